// The mechanisms of the planted bugs. The catalogue says what each one is.
#pragma once

#include "properties/bugs.h"

namespace lockstep::properties::plants {

// muon.cpp
extern const Plant kPartlyReducedMatrix;
extern const Plant kMuonOffWhenSharded;
extern const Plant kMuonIsSgd;

// accumulation.cpp
extern const Plant kLastMicroBatchOnly;
extern const Plant kMeanOfMeans;
extern const Plant kScaledPerStage;
extern const Plant kTiedGradientUnreduced;

// scaling.cpp
extern const Plant kClipInverted;
extern const Plant kClipsTheUpdate;
extern const Plant kOverflowNotShared;
extern const Plant kPhantomLossScale;

// layout.cpp
extern const Plant kEmptyParameterLookup;
extern const Plant kDivergentUnused;
extern const Plant kPaddingSummed;
extern const Plant kShardInPadding;

// streams.cpp
extern const Plant kBucketRefilled;
extern const Plant kBufferRecycled;
extern const Plant kWaitsOnWrongStream;

// experts.cpp
extern const Plant kExpertsMissingFromNorm;
extern const Plant kScaledByExpertRanks;
extern const Plant kEmptyInputGradient;
extern const Plant kOverStrictAssertion;
extern const Plant kEmptyPathBlocks;
extern const Plant kIdleExpertSkipsHook;
extern const Plant kFusedWeightUnmapped;

// sequence.cpp
extern const Plant kAveragedOverSequenceRanks;
extern const Plant kLocalLabelCount;
extern const Plant kPositionsRestart;
extern const Plant kEvenHeadsTakenForUneven;
extern const Plant kEqualShardsAssumed;
extern const Plant kSavedInputOverwritten;

// recomputation.cpp
extern const Plant kBalanceCountedTwice;
extern const Plant kFrozenWeightReleased;

// offload.cpp
extern const Plant kMiddleMicroBatchesDropped;
extern const Plant kResyncBypassed;

// names.cpp
extern const Plant kLastFieldIgnored;

// errors.cpp
extern const Plant kCatchAll;

// checkpoints.cpp
extern const Plant kMergedInTextOrder;
extern const Plant kTiedByAddress;
extern const Plant kStaleCopy;

}  // namespace lockstep::properties::plants
