#include "common/checkpoint/name.h"

#include <fmt/core.h>

#include <fstream>

#include "common/checkpoint/saved.h"
#include "common/refusal.h"
#include "support/files.h"

namespace lockstep::checkpoint {
namespace {

using namespace lockstep::testing;

std::string show(const std::optional<Number>& number) { return number ? to_text(*number) : "-"; }

// "value step epoch", and then whatever else is set.
std::string summary(const ParsedName& name) {
  std::string text =
      fmt::format("{} {} {}", show(name.fields.value), show(name.fields.step), show(name.fields.epoch));
  if (name.last) text += " last";
  if (name.end) text += " end";
  if (name.version > 0) text += fmt::format(" v{}", name.version);
  if (name.companion) text += " companion";
  if (name.marker) text += " marker";
  if (name.shard) text += fmt::format(" shard{}", *name.shard);
  if (name.fields.sign_in_doubt) text += " doubt";
  return text;
}

struct Row {
  const char* name;
  const char* expected;
  const char* monitor = "val_loss";
};

void expect_all(std::initializer_list<Row> rows) {
  for (const Row& row : rows) {
    EXPECT_EQ(summary(NameReader{row.monitor}.read_path(row.name)), row.expected)
        << row.name << ", " << row.monitor;
  }
}

TEST(Names, OfLightningNeMoDeepSpeedAndTransformers) {
  expect_all({{"gpt--val_loss=2.3456-epoch=3.ckpt", "2.3456 - 3"},
              {"gpt--val_loss=2.3456-epoch=3-consumed_samples=4096.0", "2.3456 - 3"},
              {"global_step=1000", "1000 1000 -", "global_step"},
              {"epoch=3-val_loss=0.25", "0.25 - 3"},
              {"epoch=3-val_loss=0.25.ckpt", "0.25 - 3"},
              {"epoch=3-step=400.ckpt", "- 400 3"},
              {"val_loss=-1.5000-epoch=0.ckpt", "-1.5 - 0"},
              {"val_loss=1e-05-epoch=2.ckpt", "1e-05 - 2"},
              {"val_loss=1.25e-03-epoch=2.ckpt", "0.00125 - 2"},
              {"val_loss=2.50E+02-epoch=2.ckpt", "250.0 - 2"},
              {"val_loss=nan-epoch=2.ckpt", "nan - 2"},
              {"val_loss=inf-epoch=2.ckpt", "inf - 2"},
              {"val_loss=-inf-epoch=2.ckpt", "-inf - 2"},
              {"val_loss=0.5-epoch=1-last.ckpt", "0.5 - 1 last"},
              {"val_loss=0.5-epoch=1-last-v1.ckpt", "0.5 - 1 last v1"},
              {"val_loss=0.5-v1.ckpt", "0.5 - - v1"},
              {"val_loss=0.5-epoch=1-EMA.ckpt", "0.5 - 1 companion"},
              {"val_loss=0.5-epoch=1-last-EMA.ckpt", "0.5 - 1 last companion"},
              {"val_loss=0.5-epoch=1-EMA", "0.5 - 1 companion"},
              {"val_loss=0.5-epoch=1-last-unfinished", "0.5 - 1 last marker"},
              {"val_loss=0.5-epoch=1-end.ckpt", "0.5 - 1 end"},
              {"val_loss_ema=0.9-val_loss=0.5.ckpt", "0.5 - -"},
              {"val_loss=0.9-loss=0.5.ckpt", "0.5 - -", "loss"},
              {"global_step=900-step=7", "7 7 -", "step"},
              {"acc10=0.9-acc=0.7.ckpt", "0.7 - -", "acc"},
              {"val_loss=0.57_epoch=1.ckpt", "0.57 - 1"},
              {"step=15_loss=0.5.ckpt", "15 15 -", "step"},
              {"val_loss=0.5--epoch=1.ckpt", "0.5 - 1"},
              {"val_loss=0.5-3.ckpt", "0.5 - -"},
              {"val_loss_sweep/val_loss=0.5-epoch=1.ckpt", "0.5 - 1"},
              {"mp_rank_01/val_loss=0.5-epoch=1.ckpt", "0.5 - 1 shard1"},
              {"last.ckpt", "- - - last"},
              {"last-v2.ckpt", "- - - last v2"},
              {"global_step1000", "- 1000 -"},
              {"checkpoint-500", "- 500 -"},
              {"checkpoint-500-backup", "- - -"},
              {"tmp-checkpoint-500", "- - -"}});
  EXPECT_EQ(NameReader{"x"}.read("epoch=3-consumed_samples=4096.0").fields.samples, 4096);
}

TEST(Names, KeysAreComparedWhole) {
  expect_all({{"val_loss=0.9.ckpt", "- - -", "loss"},
              {"eval_loss=0.9.ckpt", "- - -"},
              {"retrieval_loss=0.9-maxepoch=5-timestep=3.ckpt", "- - -"},
              {"eval_score=0.9.ckpt", "- - -", "val_score"},
              {"ema_val_loss=0.9.ckpt", "- - -"},
              {"kl_loss=0.9.ckpt", "- - -", "loss"},
              {"epoch=1-best_val_loss=0.9.ckpt", "- - 1"},
              {"epoch=1-val/loss=0.9.ckpt", "- - 1", "loss"},
              {"epoch_1_kl_loss_0.9.pt", "- - 1", "loss"},
              {"ep1-val-loss-0.9.pt", "- - 1", "loss"},
              {"top1_acc=0.9.ckpt", "- - -", "acc"},
              {"acc10=0.9.ckpt", "- - -", "acc"},
              {"loss2-epoch=3.ckpt", "- - 3", "loss"},
              {"global_step=900", "- 900 -", "step"},
              {"epoch=2-val_acc_epoch=1.00-train_loss_step=0.00.ckpt", "1.0 - 2", "val_acc_epoch"},
              {"max_steps=100-warmup_epochs=5.ckpt", "- - -"},
              {"mode=inference-backend", "- - -", "mode"},
              {"last_layer-epoch=3.ckpt", "- - 3"},
              {"step=9007199254740993", "9007199254740993 9007199254740993 -", "step"}});
}

TEST(Names, TwoReadingsAreNone) {
  expect_all({{"val_loss=0.1-val_loss=0.2.ckpt", "- - -"},
              {"val_loss=0_25.ckpt", "- - -"},
              {"val_loss_1p25.pt", "- - -"},
              {"val_loss=1p25.pt", "- - -"},
              {"val_loss=1,25.pt", "- - -"},
              {"val_loss=0.2.5.pt", "- - -"},
              {"val_loss=1e999.ckpt", "- - -"},
              {"acc1_0.93.pt", "- - -", "acc"},
              {"cnn_0.25_loss_0.9_acc.h5", "- - -", "loss"},
              {"val_loss.25.h5", "- - -"},
              {"epoch02-val_loss-0.32.ckpt", "- - 2"},
              {"val_loss-0.32.ckpt", "0.32 - - doubt"},
              {"checkpoint_12.pth", "- - -"}});
}

TEST(Names, AsPeopleWriteThem) {
  expect_all({{"epoch-25-loss-0.0194-val_loss-0.0085.pth.tar", "0.0194 - 25", "loss"},
              {"weights.epoch-15-val_loss--0.85.hdf5", "-0.85 - 15"},
              {"best-ep-38-val_iou-0.898-val_loss-0.064.hdf5", "0.898 - 38", "val_iou"},
              {"checkpoint-46e-val_acc_0.96.hdf5", "0.96 - -", "val_acc"},
              {"250316_cnn_lstm_loss_0.113_acc_0.9383.pth", "0.113 - -", "loss"},
              {"net_epoch_191_best_val_acc_0.93_train_acc_0.92.h5", "0.93 - 191", "val_acc"},
              {"128x128_acc_0.94_val-acc_0.95_val-loss_0.0586_0.22M.h5", "0.0586 - -"},
              {"resnet50_val_loss=0.3.ckpt", "0.3 - -"},
              {"epochepoch=03-lossval_loss=0.25.ckpt", "0.25 - 3"},
              {"epoch_epoch=03_val_loss_val_loss=0.25.ckpt", "0.25 - 3"},
              {"epoch=3val_loss=nanstep=8.ckpt", "nan 8 3"},
              {"epoch= 3-val_loss= 0.25.ckpt", "0.25 - 3"},
              {"epoch=3-val_loss=tensor(0.25).ckpt", "0.25 - 3"},
              {"bestValLoss0.25Epoch3.pt", "0.25 - 3"},
              {"epoch=3-val_loss=0.25.ckpt", "0.25 - 3", "val/loss"},
              {"s1bert25hz-2kh-longer-epoch=68e-step=50232.ckpt", "- 50232 68"},
              {"voice_e8_s200.pth", "- 200 8"},
              {"checkpoint-400000steps.pkl", "- 400000 -"},
              {"densenet121_30epochs.pth", "- - 30"},
              {"model-step50k", "- 50000 -"},
              {"model.ckpt-1000.data-00000-of-00001", "- 1000 -"},
              {"iter_0001000", "1000 1000 -", "step"},
              {"policy_last.ckpt", "- - - last"},
              {"Last_v1.ckpt", "- - - last"},
              {"epoch=3-last_fp32.ckpt.tar.gz", "- - 3 last"},
              {"val_loss=1.e-03.ckpt", "0.001 - -"},
              {"net_epoch(12)_step(3000)_R1[0.9012]_R5[0.95].ckpt", "0.9012 3000 12", "R1"},
              {"net-epoch.299-val_acc1.81.2840.pth", "81.284 - 299", "val_acc1"},
              {"unetepoch=epoch=17-val_val_loss=0.3.ckpt", "0.3 - 17"},
              {"unetepoch12_loss_val_loss=0.3.ckpt", "0.3 - 12"},
              {"bestval_loss=0.3.ckpt", "0.3 - -"},
              {"last-epoch=3-step=9.ckpt", "- 9 3 last"},
              {"ep2-ba30-rank1.pt", "- 30 2 shard1"}});
}

TEST(Names, InsidePaths) {
  expect_all({{"https://host.invalid/x/asr--val_wer%3D0.28-epoch%3D55-last.ckpt?download=true",
               "0.28 - 55 last", "val_wer"},
              {"C:\\runs\\val_loss=0.1\\epoch=3.ckpt", "- - 3"},
              {"runs/epoch=1-val/loss=0.2-val/acc=0.9.ckpt", "0.2 - 1", "val/loss"},
              {"runs/epoch=1-val/loss=0.2-val/acc=0.9.ckpt", "0.9 - 1", "val/acc"},
              {"runs/epoch=1-metrics/f1=0.9.ckpt", "- - 1"},
              {"lr=0.1-baseline/epoch=3-step=4.ckpt", "- 4 3"},
              {"pre_train/loss=0.5.ckpt", "0.5 - -", "loss"},
              {"out/checkpoint-500/global_step500/mp_rank_00_model_states.pt", "- 500 -"},
              {"out/checkpoint-500/latest", "- 500 -"},
              {"out/checkpoint-500/model-00001-of-00002.safetensors", "- 500 -"},
              {"epoch=3-val_loss=0.2.ckpt/global_step70/x_optim_states.pt", "0.2 70 3"},
              {"iter_0002000/mp_rank_01_003/model_optim_rng.pt", "- 2000 - shard1"},
              {"tp_rank_01_pp_rank_002/a--val_loss=1.0-last.ckpt", "1.0 - - last shard1"},
              {"train/checkpoints/020000/pretrained_model", "- 20000 -"},
              {"train/checkpoints/last/pretrained_model", "- - - last"},
              {"out/checkpoint-last/pytorch_model.bin", "- - - last"},
              {"out/1000/mp_rank_00_model_states.pt", "- 1000 -"},
              {"epoch=12-trainer/global_step=1000.0.ckpt", "- 1000 12"},
              {"lr0.1_epoch100/best.pth", "- - -"},
              {"step_2/checkpoints/best.ckpt", "- - -"},
              {"", "- - -"},
              {"///", "- - -"}});
}

TEST(Names, ATemplateDecides) {
  const NameReader reader{"val-loss", NameTemplate("{epoch:02d}-{val-loss:.2f}")};
  EXPECT_EQ(summary(reader.read_path("runs/07--0.25-last-v1.ckpt")), "-0.25 - 7 last v1");
  EXPECT_EQ(summary(reader.read_path("other-val-loss=0.25.ckpt")), "- - -");
}

TEST(Names, OfTheCorpus) {
  SKIP_WITHOUT_DATA();
  std::ifstream lines(data_dir() / "corpus/checkpoint-names.jsonl");
  int count = 0;
  for (std::string line; std::getline(lines, line); ++count) {
    const Json::Value label = json(line);
    const ParsedName name = NameReader{label["monitor"].asString()}.read_path(label["name"].asString());
    EXPECT_EQ(show(name.fields.value), show(metric_from_json(label["value"]))) << line;
    EXPECT_EQ(show(name.fields.step), show(metric_from_json(label["step"]))) << line;
    EXPECT_EQ(show(name.fields.epoch), show(metric_from_json(label["epoch"]))) << line;
    EXPECT_EQ(name.last, label["last"].asBool()) << line;
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace lockstep::checkpoint
