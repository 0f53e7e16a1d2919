//! Reads the planner's holds from the Node, and lets them expire if the planner is gone.

use std::time::Instant;

use shardgate_core::hold::{HOLDS, LIFETIME, NodeHolds};
use shardgate_core::view::View;
use tokio::sync::watch;

use crate::model::NodeFacts;

#[derive(Default)]
pub(crate) struct HoldWatch {
    nodes: Option<watch::Receiver<View<NodeFacts>>>,
    /// The annotation as the latest pass saw it, and since when. Only our own clock counts, so the
    /// planner's need not agree with it.
    seen: Option<(String, Instant)>,
}

impl HoldWatch {
    pub(crate) fn new(nodes: Option<watch::Receiver<View<NodeFacts>>>) -> Self {
        Self { nodes, seen: None }
    }

    /// Returns the holds that are in force for one pass.
    pub(crate) fn look(&mut self, node: Option<&NodeFacts>, now: Instant) -> NodeHolds {
        let Some(text) = node.and_then(|node| node.annotations.get(HOLDS)) else {
            self.seen = None;
            return NodeHolds::default();
        };
        self.seen.take_if(|(earlier, _)| earlier != text);
        let (_, since) = self.seen.get_or_insert_with(|| (text.clone(), now));
        if now - *since >= LIFETIME {
            return NodeHolds::default();
        }
        serde_json::from_str(text).unwrap_or_default()
    }

    /// Resolves when the annotation has changed, since an eviction is waiting for each new hold.
    pub(crate) async fn changed(&mut self) {
        let seen = self.seen.as_ref().map(|(text, _)| text);
        let differs = |nodes: &View<NodeFacts>| {
            nodes.iter().any(|(_, node)| node.annotations.get(HOLDS) != seen)
        };
        if let Some(nodes) = &mut self.nodes
            && nodes.wait_for(differs).await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn holds_expire_unless_their_version_changes() {
        let (mut watch, start) = (HoldWatch::default(), Instant::now());
        let mut look = |version: u64, seconds| {
            let text = format!(r#"{{"version": {version}, "holds": []}}"#);
            let node =
                NodeFacts { annotations: [(HOLDS.into(), text)].into(), ..Default::default() };
            watch.look(Some(&node), start + Duration::from_secs(seconds)).version
        };
        assert_eq!([look(1, 0), look(1, 59), look(1, 60)], [1, 1, 0]);
        assert_eq!([look(2, 61), look(2, 120), look(2, 121)], [2, 2, 0]);
    }
}
