#include "cli/html/markup.h"

namespace lockstep::cli::html {

// It has no child selectors, since the page is also XML.
const char* const kStyle = R"css(
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #16202c; --dim: #5a6675; --line: #dfe3e9;
  --well: #f1f3f6; --pass: #12805c; --fail: #cf2e3e; --unchecked: #9a6700; --blue: #2563c9; --violet: #9048c9;
  --pass-wash: #e3f5ee; --fail-wash: #fdecee; --unchecked-wash: #fdf3d9;
  --mono: ui-monospace, SFMono-Regular, Menlo, Consolas, "DejaVu Sans Mono", monospace }
@media (prefers-color-scheme: dark) { :root { --page: #0d1117; --card: #161c24; --ink: #e6ebf1; --dim: #97a3b2;
  --line: #2a333f; --well: #1e2630; --pass: #45c795; --fail: #ff7480; --unchecked: #e6b547; --blue: #6ea8ff;
  --violet: #c891f5; --pass-wash: #12302a; --fail-wash: #3a1c23; --unchecked-wash: #352b13 } }
* { box-sizing: border-box; margin: 0 }
body { background: var(--page); color: var(--ink); overflow-wrap: anywhere;
  font: 15px/1.5 Inter, system-ui, -apple-system, "Segoe UI", sans-serif }
main { max-width: 1080px; margin: auto; padding: 24px 20px 40px; display: grid; gap: 16px;
  grid-template-columns: minmax(0, 1fr) }
.pass { --tone: var(--pass); --wash: var(--pass-wash) }
.fail, .internal { --tone: var(--fail); --wash: var(--fail-wash) }
.unchecked, .refused { --tone: var(--unchecked); --wash: var(--unchecked-wash) }
.brand, footer { color: var(--dim); font-size: 13px }
.brand b { color: var(--ink); font-size: 15px; margin-right: 6px }
h1 { font-size: 25px; line-height: 1.3; letter-spacing: -.02em; font-weight: 650; margin: 8px 0 4px }
h1 .badge { font-size: 15px; vertical-align: 3px; margin-right: 12px; padding: 4px 12px; background: var(--tone);
  color: var(--card) }
h2 { font-size: 16px; font-weight: 650; letter-spacing: -.01em }
h3 { font-size: 13px; font-weight: 600 }
.badge { display: inline-block; padding: 1px 8px; border-radius: 6px; background: var(--wash); color: var(--tone);
  font-size: 12px; font-weight: 700; letter-spacing: .04em; text-transform: uppercase; white-space: nowrap }
section { background: var(--card); border: 1px solid var(--line); border-radius: 12px; padding: 18px 20px;
  display: grid; gap: 12px; align-content: start; grid-template-columns: minmax(0, 1fr) }
.caption, .dim { color: var(--dim); font-size: 13px }
.line { display: block }
section .caption { margin-top: -8px }
.pair, .charts, .tiles, .checks { display: grid; gap: 16px }
.pair { grid-template-columns: repeat(auto-fit, minmax(min(100%, 400px), 1fr)) }
.pair:empty { display: none }
.charts { grid-template-columns: repeat(auto-fill, minmax(min(100%, 280px), 1fr)) }
.tiles { grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)); gap: 8px }
.tile { background: var(--well); border-radius: 8px; padding: 8px 12px; color: var(--dim); font-size: 12px }
.tile b { display: block; color: var(--tone, var(--ink)); font-size: 20px; font-weight: 650; letter-spacing: -.02em }
.checks { grid-template-columns: repeat(auto-fill, minmax(min(100%, 290px), 1fr)); gap: 8px 20px }
.check { display: grid; grid-template-columns: 22px 1fr; gap: 0 8px; align-content: start; font-weight: 550 }
.check i { grid-row: span 2; height: 22px; border-radius: 50%; background: var(--wash); color: var(--tone);
  font: 700 12px/22px system-ui; text-align: center }
.check .dim { font-weight: 400 }
.finding { border-left: 3px solid var(--fail); padding-left: 14px; display: grid; gap: 8px;
  grid-template-columns: minmax(0, 1fr) }
.cause { color: var(--fail); font: 600 16px/1.4 var(--mono) }
.advice { background: var(--well); border-radius: 8px; padding: 8px 12px }
code, pre, .mono { font: 12.5px/1.55 var(--mono) }
pre { background: var(--well); border-radius: 8px; padding: 10px 12px; white-space: pre-wrap }
pre.command { user-select: all }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 13.5px; font-variant-numeric: tabular-nums;
  overflow-wrap: normal }
th { color: var(--dim); font-size: 12px; font-weight: 550; text-align: left }
th, td { padding: 5px 14px 5px 0; border-bottom: 1px solid var(--line); vertical-align: top }
tr:last-child td { border-bottom: 0 }
td.mono { overflow-wrap: anywhere; min-width: 9em }
summary { cursor: pointer; color: var(--blue); font-size: 13.5px }
details[open] summary { margin-bottom: 10px }
details section { border: 0; padding: 10px 0 }
svg { display: block; width: 100% } figure { max-width: 360px }
svg text { fill: var(--dim); font-size: 10px }
.rule { stroke: var(--line) }
.error, .a { --stroke: var(--blue) } .bound { --stroke: var(--dim) } .b { --stroke: var(--violet) }
path.series { fill: none; stroke: var(--stroke); stroke-width: 1.8; stroke-linejoin: round; stroke-linecap: round }
path.bound, path.b { stroke-dasharray: 4 4 }
circle { fill: var(--stroke) } circle.over { fill: var(--fail) }
.legend { display: flex; flex-wrap: wrap; gap: 2px 14px; color: var(--dim); font-size: 12px; align-items: center }
.legend i { display: inline-block; width: 12px; height: 12px; border-radius: 3px; margin-right: 5px;
  vertical-align: -2px; background: var(--stroke) }
.r0 { --stroke: #8fb4e640 } .r1 { --stroke: #6b9fe380 } .r2 { --stroke: #4a86d9c0 }
.r3 { --stroke: #f2913d } .r4 { --stroke: #d9303f }
.strips { display: grid; grid-template-columns: fit-content(45%) minmax(0, 1fr) auto; gap: 2px 12px;
  align-items: center; font-size: 12px; font-variant-numeric: tabular-nums }
.strips svg { height: 16px } .strips path { stroke: var(--stroke) }
.strips .mono { font-size: 11.5px } .over { color: var(--fail); font-weight: 600 }
.ends { display: flex; justify-content: space-between; color: var(--dim); font-size: 12px }
.heat { display: grid; grid-template-columns: minmax(0, 1fr) auto; gap: 6px 0 }
.heat svg { height: 100%; border-radius: 4px; background: var(--well) }
.heat path { shape-rendering: crispEdges }
.heat .edge { fill: none; stroke: #fff; stroke-width: 3; vector-effect: non-scaling-stroke }
.heat .halo { stroke: #000; stroke-width: 7; opacity: .7 }
.owners { position: relative; width: 92px }
.owners div { position: absolute; left: 8px; right: 0; padding-left: 8px; border-left: 2px solid var(--dim);
  display: grid; align-content: center; font-size: 12px; line-height: 1.25; overflow: hidden; white-space: nowrap }
.ramp { height: 8px; border-radius: 4px }
.lanes { display: grid; gap: 3px 8px; font-size: 12px }
.lanes h3 { border-bottom: 2px solid var(--line); padding-bottom: 4px; margin-bottom: 3px }
.op { background: var(--well); border: 1px solid var(--line); border-radius: 6px; padding: 3px 8px }
.op .dim { margin-right: 6px; font-size: 11.5px } .op small { display: block; font-size: 11.5px; color: var(--dim) }
.op.wait { background: none; border-color: transparent; color: var(--blue); font-style: italic }
.op.pending { background: none; border-style: dashed; color: var(--dim) }
.op.culprit { background: var(--fail-wash); border: 2px solid var(--fail); color: var(--fail); font-weight: 650 }
.op.culprit small { color: var(--ink); font-weight: 400 }
.gap { grid-column: 1 / -1; text-align: center; color: var(--dim) }
.bars { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 230px), 1fr)); gap: 8px 20px }
.bar { font-size: 12.5px } .bar .ends { color: var(--tone, var(--ink)) }
.track { height: 5px; border-radius: 3px; background: var(--well) }
.track div { height: 100%; border-radius: 3px; background: var(--blue) }
@media (max-width: 560px) { main { padding: 16px 10px } section { padding: 14px } h1 { font-size: 20px } }
)css";

}  // namespace lockstep::cli::html
