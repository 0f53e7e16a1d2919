//! Every planned way for the plugin to leave a node accounts for its claims.

use shardgate_tests::{Cluster, assert_says, await_true};

use super::count;
use crate::operator::await_words;
use crate::priority::on;
use crate::reservations::{GPU, cluster, reservations};
use crate::{OURS, slice};

const VALUES: &str = "
preset: dynamic
webhook: {nodeSelector: {kubernetes.io/hostname: node-1}}
config: {admission: {memoryQuota: true}, node: {quietPeriod: 1s, settlePeriod: 1h}}
";
const HELM: &str = "helm -n shardgate-system";
const UPGRADE: &str = "helm -n shardgate-system upgrade shardgate manifests/chart --reuse-values";
const PAUSE: &str = "kubectl label node node-2 shardgate.dev/plugin=paused";
const RESUME: &str = "kubectl label node node-2 shardgate.dev/plugin-";

#[test]
#[ignore = "needs a cluster"]
fn leaving_is_refused_while_it_would_strand_a_holder_and_an_uninstall_leaves_nothing() {
    let cluster = &cluster([0, 1, 1], VALUES);
    cluster.run(&format!(
        "kubectl label nodes --all pool=gpu; {UPGRADE} --set plugin.nodeSelector.pool=gpu --wait"
    ));
    cluster.await_shardgate();
    run_holder(cluster);
    let ways = [
        PAUSE.to_owned(),
        "kubectl label node node-2 pool-".to_owned(),
        format!("{OURS} delete daemonset shardgate-plugin"),
        "kubectl shardgate pre-uninstall".to_owned(),
        format!("{UPGRADE} --set plugin.nodeSelector.pool=other"),
        format!("{UPGRADE} --set plugin.enabled=false"),
    ];
    for way in ways {
        // The webhook's checks fail open, which a busy machine can cause.
        await_true("the webhook to refuse", || {
            let said = cluster.try_run(&format!("{PAUSE} --dry-run=server"), "");
            said.inspect(|said| println!("not refused: {said}"))
                .is_err_and(|it| it.contains("default/holder"))
        });
        let refusal = cluster.try_run(&way, "").expect_err(&way);
        assert_says(&refusal, &["pods on node-2 have claims", "default/holder", "kubectl drain"]);
    }
    // Helm would otherwise uninstall only the objects of the upgrade that failed.
    cluster.run(&format!("{HELM} rollback shardgate 2"));
    cluster.run("kubectl label node node-2 other=label; kubectl label node node-1 pool-");

    // The check fails open, so the plugin can still be made to leave.
    cluster.run(&format!("{OURS} scale deployment shardgate-webhook --replicas=0"));
    await_true("the pause", || cluster.try_run(PAUSE, "").is_ok());
    cluster.run(&format!("{OURS} scale deployment shardgate-webhook --replicas=2"));
    await_no_plugin(cluster);
    cluster.run("kubectl delete pod holder --grace-period=1 --wait=false");
    await_words(
        cluster,
        "doctor",
        &["(default/holder): the pod has a claim on a node without the plugin"],
    );
    await_words(cluster, "explain pod/holder", &["cannot release its claim"]);
    cluster.run(RESUME);
    await_true("the holder to end", || count(cluster, "pods") == 0);

    // The device is still reserved, and nothing holds it.
    cluster.run(PAUSE);
    await_no_plugin(cluster);
    assert_eq!(count(cluster, "resourceslices"), 0);
    await_true("the reservation to go", || reservations(cluster).is_empty());
    cluster.run(RESUME);
    cluster.node(2).await_allocatable(GPU, 1);

    run_holder(cluster);
    let uninstall = format!("{HELM} uninstall shardgate --wait");
    assert_says(
        &cluster.try_run(&uninstall, "").unwrap_err(),
        &["nothing was removed", "default/holder"],
    );
    cluster.run("kubectl drain node-2 --ignore-daemonsets --force --timeout=100s");
    cluster.run(&uninstall);
    let kinds = "all,configmaps,secrets,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,\
        leases,podtemplates,priorityclasses,deviceclasses,resourceslices,resourceclaims,resourceclaimtemplates";
    await_true("everything to go", || {
        let left = cluster.run(&format!("kubectl get {kinds} -A -o name | grep shardgate || true"));
        println!("left: {left:?}");
        left.is_empty()
    });
    for node in cluster.nodes() {
        let mut object = node.object();
        object["status"]["images"].take();
        assert!(!object.to_string().contains("shardgate"), "{object}");
    }
}

fn run_holder(cluster: &Cluster) {
    cluster.create(&on("node-2", slice("holder", 1000))).unwrap();
    cluster.await_running("holder");
}

fn await_no_plugin(cluster: &Cluster) {
    let on_node = "-l app.kubernetes.io/component=plugin --field-selector spec.nodeName=node-2";
    await_true("the plugin to leave", || count(cluster, &format!("pods -A {on_node}")) == 0);
}
