// The known ways in which a trainer departs from the intended maths.
#pragma once

#include <array>
#include <string_view>

namespace lockstep::oracles::causes {

inline constexpr std::string_view kDocumentsLeak = "attention-leaks-between-documents";
inline constexpr std::string_view kMaskIgnored = "attention-mask-ignored";
inline constexpr std::string_view kPositionsIgnored = "position-ids-ignored";
inline constexpr std::string_view kMicroBatchesLost = "micro-batches-lost";
inline constexpr std::string_view kMicroBatchesUnweighted = "micro-batches-unweighted";
inline constexpr std::string_view kRanksLost = "ranks-lost";
inline constexpr std::string_view kGradientNotReduced = "gradient-not-reduced";
inline constexpr std::string_view kGradientScaled = "gradient-scaled";
inline constexpr std::string_view kGradientStale = "gradient-stale";
inline constexpr std::string_view kGradientNotCleared = "gradient-not-cleared";
inline constexpr std::string_view kClipSkipped = "clip-skipped";
inline constexpr std::string_view kClipInverted = "clip-inverted";
inline constexpr std::string_view kClipByLocalNorm = "clip-by-local-norm";
inline constexpr std::string_view kClipByWrongNorm = "clip-by-wrong-norm";
inline constexpr std::string_view kClipAfterOrthogonalisation = "clip-after-orthogonalisation";
inline constexpr std::string_view kNormAfterOrthogonalisation = "norm-after-orthogonalisation";
inline constexpr std::string_view kNormAfterClipping = "norm-after-clipping";
inline constexpr std::string_view kNormMisreported = "norm-misreported";
inline constexpr std::string_view kWrongOptimizer = "wrong-optimizer";
inline constexpr std::string_view kWrongDecay = "wrong-weight-decay";
inline constexpr std::string_view kWrongNesterov = "wrong-nesterov";
inline constexpr std::string_view kWrongBiasCorrection = "wrong-bias-correction";
inline constexpr std::string_view kWrongUnusedRule = "wrong-unused-rule";
inline constexpr std::string_view kCounterOffset = "step-counter-offset";
inline constexpr std::string_view kScheduleOffset = "schedule-offset";
inline constexpr std::string_view kStateLost = "state-lost";
inline constexpr std::string_view kUpdateMissing = "update-missing";
inline constexpr std::string_view kUpdateScaled = "update-scaled";
inline constexpr std::string_view kMuonNotOrthogonalised = "muon-not-orthogonalised";
inline constexpr std::string_view kMuonPartlyReduced = "muon-partly-reduced-matrix";
inline constexpr std::string_view kMuonPerMicroBatch = "muon-per-micro-batch";
inline constexpr std::string_view kMuonSettings = "muon-wrong-settings";
inline constexpr std::string_view kMuonShapeFactor = "muon-wrong-shape-factor";
inline constexpr std::string_view kPrecisionLost = "precision-lost";
inline constexpr std::string_view kOverflowNotSkipped = "overflow-not-skipped";
inline constexpr std::string_view kOverflowNotShared = "overflow-not-shared";
inline constexpr std::string_view kSkipWithoutOverflow = "skip-without-overflow";
inline constexpr std::string_view kWeightNotRefreshed = "weight-not-refreshed";
inline constexpr std::string_view kZenFlowColumns = "zenflow-wrong-columns";
inline constexpr std::string_view kZenFlowBoundary = "zenflow-wrong-boundary";
inline constexpr std::string_view kZenFlowMean = "zenflow-wrong-mean";
inline constexpr std::string_view kZenFlowStaleness = "zenflow-wrong-staleness";

inline constexpr std::array kAll = {kDocumentsLeak,
                                    kMaskIgnored,
                                    kPositionsIgnored,
                                    kMicroBatchesLost,
                                    kMicroBatchesUnweighted,
                                    kRanksLost,
                                    kGradientNotReduced,
                                    kGradientScaled,
                                    kGradientStale,
                                    kGradientNotCleared,
                                    kClipSkipped,
                                    kClipInverted,
                                    kClipByLocalNorm,
                                    kClipByWrongNorm,
                                    kClipAfterOrthogonalisation,
                                    kNormAfterOrthogonalisation,
                                    kNormAfterClipping,
                                    kNormMisreported,
                                    kWrongOptimizer,
                                    kWrongDecay,
                                    kWrongNesterov,
                                    kWrongBiasCorrection,
                                    kWrongUnusedRule,
                                    kCounterOffset,
                                    kScheduleOffset,
                                    kStateLost,
                                    kUpdateMissing,
                                    kUpdateScaled,
                                    kMuonNotOrthogonalised,
                                    kMuonPartlyReduced,
                                    kMuonPerMicroBatch,
                                    kMuonSettings,
                                    kMuonShapeFactor,
                                    kPrecisionLost,
                                    kOverflowNotSkipped,
                                    kOverflowNotShared,
                                    kSkipWithoutOverflow,
                                    kWeightNotRefreshed,
                                    kZenFlowColumns,
                                    kZenFlowBoundary,
                                    kZenFlowMean,
                                    kZenFlowStaleness};

// Whether the optimizer receives a wrong gradient, and is itself right.
constexpr bool is_of_gradient(std::string_view cause) {
  return cause.starts_with("gradient-") || cause.starts_with("micro-batches-") || cause == kRanksLost;
}

}  // namespace lockstep::oracles::causes
