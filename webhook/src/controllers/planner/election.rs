//! Elects the replica that plans, by a Lease.
//!
//! A replica judges a Lease's age by its own clock, so the replicas' clocks need not agree. Two
//! leaders at once would reserve a device too many, which then goes back, and would evict only for
//! the hold that the Node has.

use std::time::{Duration, Instant};
use std::{env, process};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use shardgate_k8s::api::{ApiError, call};
use tokio::time::{sleep, timeout_at};

const NAME: &str = "shardgate-planner";
/// The others take over once the Lease has not changed for this long.
const DURATION: Duration = Duration::from_secs(10);
/// A leader stops if it cannot renew the Lease for this long.
const RENEW_WITHIN: Duration = Duration::from_secs(7);
pub(super) const PERIOD: Duration = Duration::from_secs(2);

pub(super) struct Election {
    leases: Api<Lease>,
    /// A restarted container has the same one, and so need not wait.
    identity: String,
    /// The Lease as it was last read or written, and since when it has been so.
    seen: Option<(Lease, Instant)>,
}

impl Election {
    pub(super) fn new(client: Client) -> Self {
        let identity = format!("{}_{}", env::var("HOSTNAME").unwrap_or_default(), process::id());
        Self { leases: Api::default_namespaced(client), identity, seen: None }
    }

    /// Returns whether this replica now leads. A Lease is made only with an `owner` to go with.
    pub(super) async fn stand(&mut self, owner: Option<OwnerReference>) -> Result<bool, ApiError> {
        let lease = match (call(self.leases.get_opt(NAME)).await?, owner) {
            (Some(lease), _) => lease,
            (None, Some(owner)) => self.create(owner).await?,
            (None, None) => return Ok(false),
        };
        let is_vacant = holder(&lease).is_none_or(|holder| holder == self.identity);
        let since = match self.seen.take() {
            Some((earlier, since)) if earlier == lease => since,
            _ => Instant::now(),
        };
        self.seen = Some((lease, since));
        if !is_vacant && since.elapsed() < DURATION {
            return Ok(false);
        }
        self.write(Some(self.identity.clone())).await
    }

    /// Renews the Lease, and returns when this replica no longer leads.
    pub(super) async fn hold(&mut self) {
        let mut deadline = Instant::now() + RENEW_WITHIN;
        loop {
            sleep(PERIOD).await;
            match timeout_at(deadline.into(), self.stand(None)).await {
                Ok(Ok(true)) => deadline = Instant::now() + RENEW_WITHIN,
                Ok(Err(_)) if Instant::now() < deadline => {}
                _ => return,
            }
        }
    }

    /// Lets another replica take over at once. If that fails, it does so a little later.
    pub(super) async fn resign(&mut self) {
        if self.seen.as_ref().is_some_and(|(lease, _)| holder(lease) == Some(&self.identity)) {
            drop(self.write(None).await);
        }
    }

    /// Applying, unlike creating, can be granted for one name.
    async fn create(&self, owner: OwnerReference) -> Result<Lease, ApiError> {
        let owner_references = Some(vec![owner]);
        let metadata =
            ObjectMeta { name: Some(NAME.into()), owner_references, ..Default::default() };
        let patch = Patch::Apply(Lease { metadata, spec: None });
        call(self.leases.patch(NAME, &PatchParams::apply(NAME), &patch)).await
    }

    /// Returns `false` if another replica has written the Lease since it was seen.
    async fn write(&mut self, holder_identity: Option<String>) -> Result<bool, ApiError> {
        let Some((mut lease, _)) = self.seen.clone() else { return Ok(false) };
        lease.spec = Some(LeaseSpec {
            holder_identity,
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        match call(self.leases.replace(NAME, &PostParams::default(), &lease)).await {
            Ok(stored) => self.seen = Some((stored, Instant::now())),
            Err(error) if error.code() == Some(409) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref()
}
