//! The situations that some run has to reach, since an invariant says nothing about one that never arises.

use strum::EnumIter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum Situation {
    ArrayGrewAfterHit,
    ArraySucceededWithFailures,
    ArrayWithMixedKeys,
    ChangesOfFailureSaved,
    CrashWhileSaving,
    EntryExpired,
    ForcedRunOfCachedStep,
    GpusFreeWhileSaving,
    HitAfterSourceRanAgain,
    HitAfterWaitForEqualStep,
    HitOfArray,
    HitOfGang,
    HitOfSingleStep,
    IndexUsedBeforeItsArrayEnded,
    LaunchAfterOtherJob,
    LostArtifactMadeAgain,
    OtherJobsArtifactUsed,
    ReferenceChangedBeforeLaunch,
    RequestLandedAfterCrash,
    SaveWaitedForAgent,
    SaveWaitedForStore,
    StagedFilesLost,
    TreeCollected,
    ValuesFromArtifact,
}
