//! Calls the API server with a deadline.

use std::error::Error;
use std::sync::OnceLock;
use std::time::Duration;

use futures_util::{Stream, StreamExt as _, TryStreamExt as _, stream};
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams};
use kube::core::Status;
use serde_json::Value;
use tokio::time::timeout;

use crate::watch::ApiObject;

pub const CALL_DEADLINE: Duration = Duration::from_secs(5);
/// The page for objects that tenants write, each of which can have 1.5 MiB.
pub const SMALL_PAGE: u32 = 20;

static CHOSEN_DEADLINE: OnceLock<Duration> = OnceLock::new();

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("the API server did not answer")]
    Timeout,
    #[error("{}", .0.message)]
    Status(Box<Status>),
    /// The request was not sent, or its answer was unreadable.
    #[error("{}", root_cause(.0))]
    Transport(Box<kube::Error>),
}

impl ApiError {
    /// The HTTP status code, if the API server answered.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Status(status) => Some(status.code),
            Self::Timeout | Self::Transport(_) => None,
        }
    }

    /// Whether the API server is away or broken, as opposed to refusing.
    pub fn is_outage(&self) -> bool {
        self.code().is_none_or(|code| code >= 500)
    }
}

/// Replaces [`CALL_DEADLINE`] for this process, as a command's flag does. Only the first call counts.
pub fn set_deadline(deadline: Duration) {
    _ = CHOSEN_DEADLINE.set(deadline);
}

pub fn deadline() -> Duration {
    CHOSEN_DEADLINE.get().copied().unwrap_or(CALL_DEADLINE)
}

/// Gives an API call a deadline, so that a silent API server cannot stall the caller.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    match timeout(deadline(), request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => Err(ApiError::Status(status)),
        Ok(Err(error)) => Err(ApiError::Transport(error.into())),
        Err(_) => Err(ApiError::Timeout),
    }
}

/// Lists in pages of the `limit` of `params`, and holds only one page at a time.
pub fn in_pages<K: ApiObject>(
    api: Api<K>,
    params: ListParams,
) -> impl Stream<Item = Result<K, ApiError>> {
    let pages = stream::try_unfold(Some(params), move |params| {
        let api = api.clone();
        async move {
            let Some(params) = params else { return Ok(None) };
            let page = call(api.list(&params)).await?;
            let token = page.metadata.continue_.filter(|token| !token.is_empty());
            let next = token.map(|token| params.continue_token(&token));
            Ok(Some((stream::iter(page.items).map(Ok), next)))
        }
    });
    pages.try_flatten()
}

/// Applies a JSON merge patch to one object.
pub async fn merge_patch<K: ApiObject>(
    api: &Api<K>,
    name: &str,
    patch: Value,
) -> Result<(), ApiError> {
    call(api.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
}

/// Returns the innermost error, because the outer ones say little more than "client error".
pub(crate) fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a dyn Error {
    error.source().map_or(error, root_cause)
}
