use super::*;

#[test]
fn the_manual_lists_every_code_and_no_other() {
    let manual = include_str!("../../../docs/webhook.md");
    let (_, list) = manual.split_once("The codes are").unwrap();
    let (list, _) = list.split_once("\n\n").unwrap();
    let documented = Vec::from_iter(list.split('`').skip(1).step_by(2));
    assert_eq!(documented, Vec::from_iter(Refusal::ALL.iter().map(|code| code.as_str())));
}

#[test]
fn each_cause_has_its_code() {
    let with = |patch: Value| {
        let mut pod = gpu_pod();
        json_patch::merge(&mut pod, &patch);
        pod
    };
    let mut mounting = gpu_pod();
    mounting["spec"]["containers"][0]["volumeMounts"] =
        json!([{"mountPropagation": "Bidirectional"}]);
    let early = json!({"initContainers": [container("huawei.com/vnpu-number", "1")]});
    let cases = [
        ("admission: {privilege: {action: deny}}", gpu_pod(), "privileged"),
        ("", mounting, "bidirectional-mount"),
        ("", grace_pod(None, Some("soon"), None), "invalid-grace-period"),
        (
            "admission: {gracePeriod: {max: 1}}",
            grace_pod(None, None, Some(2)),
            "sleep-beyond-grace-period",
        ),
        ("", asking("nvidia.com/gpu=500m"), "invalid-request"),
        ("devices: [{mode: scheduled}]", with(json!({"spec": early})), "vnpu-in-init-container"),
        ("", pod(&["cpu"; 501]), "too-many-containers"),
        (
            "",
            with(json!({"metadata": {"annotations": {"amd.com/devices": "x"}}})),
            "invalid-selection",
        ),
    ];
    for (config, pod, code) in cases {
        let mutation = |it: &Context<'_>| mutate(it, Subject::NewPod, &WrittenTemplates::new());
        let denial = in_context(&with_nodes(&[]), config, &pod, mutation).unwrap().unwrap_err();
        assert_eq!(denial.code.as_str(), code);
    }
}
