/// Why an [`Override`](crate::Override) was not set, or is not shared yet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OverrideError {
    /// The key has no limit in the policy, or none of that name.
    #[error("the override matches no limit")]
    NoSuchLimit,
    /// A count is above 10^12, a burst is not for a token bucket, or the bucket would take over ten years to refill.
    #[error("the override's numbers are impossible for its limit")]
    Impossible,
    /// The key is of the wrong sort for the policy. The cause has been logged.
    #[error("the key does not suit the policy")]
    WrongKey,
    /// It holds in this process, and reaches the others once Redis is back.
    #[error("the rate limit store is unavailable")]
    StoreUnavailable,
}
