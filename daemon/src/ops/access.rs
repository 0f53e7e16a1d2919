//! Decides who may learn of pods: a caller on this loopback, or one that the API server authorises.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use k8s_openapi::api::authentication::v1::{TokenReview, UserInfo};
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::json;
use shardgate_k8s::api::call;
use shardgate_k8s::client;
use tokio::sync::OnceCell;

use super::verdicts::{ATTEMPT_WINDOW, Verdicts};

pub(super) const NEEDED: &str = "send the bearer token of a user that may get `ops.shardgate.dev`, \
    as a ClusterRoleBinding to shardgate-ops-reader allows, or use `kubectl port-forward`";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum AccessError {
    #[error("the request has no token")]
    NoToken,
    #[error("the API server does not accept the token")]
    BadToken,
    #[error("{0} lacks the permission")]
    Forbidden(String),
    #[error("too many tokens were tried; wait {} s", ATTEMPT_WINDOW.as_secs())]
    TooMany,
    #[error("the token cannot be checked now, and this server's log says why")]
    Unchecked,
}

#[derive(Default)]
pub(super) struct Authorizer {
    /// Made for the first token, which most servers never see.
    client: OnceCell<Client>,
    verdicts: Mutex<Verdicts>,
}

impl Authorizer {
    pub(super) async fn check(
        self: Arc<Self>,
        peer: IpAddr,
        headers: &HeaderMap,
    ) -> Result<(), AccessError> {
        if is_localhost(peer) {
            return Ok(());
        }
        let token = bearer_token(headers).ok_or(AccessError::NoToken)?;
        if let Some(verdict) = self.verdicts().answer_or_begin(peer, token, Instant::now()) {
            return verdict;
        }
        // In a task of its own, so that a caller cannot escape a revocation by hanging up.
        let token = token.to_owned();
        let review = tokio::spawn(async move {
            let verdict = self.review(&token).await.unwrap_or_else(|error| {
                tracing::warn!(%peer, error = format!("{error:#}"), "cannot check a token");
                Err(AccessError::Unchecked)
            });
            self.verdicts().finish(peer, &token, verdict, Instant::now())
        });
        review.await.unwrap_or(Err(AccessError::Unchecked))
    }

    fn verdicts(&self) -> MutexGuard<'_, Verdicts> {
        self.verdicts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The outer error means that the API server gave no verdict.
    async fn review(&self, token: &str) -> anyhow::Result<Result<(), AccessError>> {
        let client = self.client.get_or_try_init(client::connect).await?;
        let Some(user) = authenticate(client, token).await? else {
            return Ok(Err(AccessError::BadToken));
        };
        if is_authorised(client, &user).await? {
            return Ok(Ok(()));
        }
        Ok(Err(AccessError::Forbidden(user.username.unwrap_or_default())))
    }
}

impl IntoResponse for AccessError {
    fn into_response(self) -> Response {
        let code = match self {
            Self::NoToken | Self::BadToken => StatusCode::UNAUTHORIZED,
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::TooMany => StatusCode::TOO_MANY_REQUESTS,
            Self::Unchecked => StatusCode::SERVICE_UNAVAILABLE,
        };
        let text = format!("{self}. To read this, {NEEDED}.\n");
        (code, [(header::WWW_AUTHENTICATE, "Bearer")], text).into_response()
    }
}

/// A port-forward comes from one of these two addresses, and a listener on `[::]` sees the first
/// in its mapped form. The rest of 127.0.0.0/8 does not count, because Istio's sidecar passes on
/// the whole cluster's requests from 127.0.0.6.
fn is_localhost(peer: IpAddr) -> bool {
    peer.to_canonical() == Ipv4Addr::LOCALHOST || peer == Ipv6Addr::LOCALHOST
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

async fn authenticate(client: &Client, token: &str) -> anyhow::Result<Option<UserInfo>> {
    let review: TokenReview = serde_json::from_value(json!({"spec": {"token": token}}))?;
    let answer = call(Api::all(client.clone()).create(&PostParams::default(), &review)).await?;
    let status = answer.status.unwrap_or_default();
    Ok(if status.authenticated == Some(true) { status.user } else { None })
}

/// It names no namespace, so that being the administrator of one is not enough.
async fn is_authorised(client: &Client, user: &UserInfo) -> anyhow::Result<bool> {
    let review: SubjectAccessReview = serde_json::from_value(json!({"spec": {
        "user": user.username,
        "uid": user.uid,
        "groups": user.groups,
        "extra": user.extra,
        "resourceAttributes": {"group": "shardgate.dev", "resource": "ops", "verb": "get"},
    }}))?;
    let answer = call(Api::all(client.clone()).create(&PostParams::default(), &review)).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}
