use super::*;

const SHARED: &str = "nvidia.com/gpu.shared";
const SLICED: &str = "slices: {half: {memory: 50%}}\ndevices: [{mode: sliced, slices: [half]}]";

/// A pod with one volume, which is of the host if `source` is given.
fn mounting(resource: &str, path: &str, source: Option<&str>) -> Value {
    let mut pod = asking(&format!("{resource}=1"));
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "v", "mountPath": path}]);
    pod["spec"]["volumes"] =
        json!([{"name": "v", "hostPath": source.map(|it| json!({"path": it}))}]);
    pod
}

fn setting(mut pod: Value, name: &str) -> Value {
    pod["spec"]["containers"][0]["env"] = json!([{"name": name, "value": "x"}]);
    pod
}

#[test]
fn a_volume_is_refused_only_where_it_would_hide_or_replace_something() {
    let (slice, npu) = ("nvidia.com/gpu.sliced.half", "huawei.com/npu.sliced.half");
    let cases = [
        (slice, "/etc/ld.so.preload", None, "could replace /etc/ld.so.preload"),
        (slice, "etc/../etc//./ld.so.preload/", None, "could replace"),
        (slice, "/etc/ld.so.preload", Some("/etc/ld.so.preload"), "could replace"),
        (slice, "/usr/local/vgpu", None, "could replace /usr/local/vgpu/libvgpu.so"),
        (slice, "/usr/local/shardgate/limits", None, "could replace /usr/local/shardgate"),
        ("amd.com/gpu.sliced.half", "/etc", None, "could replace /etc/ld.so.preload"),
        ("amd.com/gpu.sliced.half", "/usr/local", None, "could replace /usr/local/shardgate"),
        (slice, "/tmp/vgpulock", None, "hides"),
        (slice, "/tmp", None, ""),
        (slice, "/etc/app", None, ""),
        (slice, "/dev/shm", None, ""),
        (SHARED, "/etc/ld.so.preload", None, ""),
        (SHARED, "/dev", None, "hides the /dev/nvidia"),
        (SHARED, "/dev", Some("/dev"), ""),
        (SHARED, "/var/run/nvidia-container-devices/all", Some("/dev/null"), "request for devices"),
        (SHARED, "/var/run/nvidia-container-devicesall", Some("/dev/null"), "request for devices"),
        (npu, "/dev/shm", None, "hides the /dev/shm"),
        (npu, "/etc/enpu/vcann-rt/npu_info.config", None, "could replace"),
        (npu, "/opt/xpu", Some("/opt/xpu"), ""),
        ("huawei.com/npu", "/usr/local/dcmi", Some("/usr/local/dcmi/"), ""),
        ("huawei.com/npu", "/usr/local/dcmi", Some("/home/dcmi"), ""),
        ("huawei.com/npu", "/usr/local/dcmi", None, "hides"),
        ("hygon.com/dcu", "/opt/hyhal/lib", None, "hides the /opt/hyhal"),
        ("amd.com/gpu", "/opt/hyhal", None, ""),
    ];
    for (resource, path, source, words) in cases {
        let outcome = admit_with(known(CLASSES), SLICED, mounting(resource, path, source));
        let refusal = outcome.err().unwrap_or_default();
        assert!(
            refusal.contains(words) && refusal.is_empty() == words.is_empty(),
            "{path}: {refusal}"
        );
    }
    let mut pod = asking(".sliced.half=1");
    pod["spec"]["containers"][0]["terminationMessagePath"] = json!("/etc/ld.so.preload");
    assert!(refusal(SLICED, pod).contains("mounts its termination message at"));
    for (slicing, is_refused) in [("soft", true), ("hard", false)] {
        let config = format!("devices: [{{mode: scheduled, scheduler: {{slicing: {slicing}}}}}]");
        let pod = mounting("huawei.com/vnpu-number", "/dev/shm", None);
        assert_eq!(admit_with(known(CLASSES), &config, pod).is_err(), is_refused);
    }
    let elsewhere = SLICED.replace("[half]}", "[half], enforcer: {library: /srv/a/lib.so}}");
    assert!(refusal(&elsewhere, mounting(npu, "/srv", None)).contains("/srv/a/lib.so"));
}

#[test]
fn a_feature_variable_passes_only_if_it_is_allowed() {
    let env = |config, name| admit(config, setting(gpu_pod(), name)).env(0, name);
    assert_eq!(env("", "NVIDIA_MOFED"), "NVIDIA_MOFED=");
    assert_eq!(env("", "NVIDIA_IMEX_CHANNELS"), "NVIDIA_IMEX_CHANNELS=");
    let config = "admission: {allowedVariables: [nvidia_imex_channels]}";
    assert_eq!(env(config, "NVIDIA_IMEX_CHANNELS"), "NVIDIA_IMEX_CHANNELS=x");
    assert_eq!(env(config, "NVIDIA_MOFED"), "NVIDIA_MOFED=");
    assert_eq!(
        admit("", gpu_pod()).env(0, "NVIDIA_NVSWITCH"),
        "NVIDIA_NVSWITCH=",
        "an image may set it"
    );
    let typo = Config::parse(b"admission: {allowedVariables: [NVIDIA_MOFFED]}").unwrap_err();
    assert!(typo.cause.contains("did you mean `NVIDIA_MOFED`"), "{typo}");
}

#[test]
fn a_slice_that_the_configuration_has_dropped_is_still_guarded() {
    let admitted = admit("", setting(asking(".sliced.half=1"), "CUDA_REDIRECT"));
    assert_eq!(admitted.env(0, "CUDA_"), "");
    assert_eq!(admit("", setting(gpu_pod(), "CUDA_REDIRECT")).env(0, "CUDA_"), "CUDA_REDIRECT=x");
    assert_eq!(admit("", setting(gpu_pod(), "NVIDIA_GPU_MEMORY_REQUEST")).env(0, "NVIDIA_GPU"), "");
}

#[test]
fn dropping_privilege_warns_of_the_hosts_nodes() {
    let warnings = |path| {
        let mut pod = mounting(SHARED, "/mnt", Some(path));
        pod["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
        admit("", pod).warnings
    };
    assert!(
        warnings("/dev/infiniband")
            .contains("cannot open the nodes in the host's \"/dev/infiniband\"")
    );
    assert!(["/dev/shm", "/devices"].iter().all(|path| !warnings(path).contains("cannot open")));
}

fn judge(config: &str, pod: &Value, before: Option<&Value>) -> String {
    let validation = |context: &Context<'_>| match before {
        Some(_) => validate_update(context, &serde_json::from_value(pod.clone()).unwrap()),
        None => validate(context, Subject::NewPod),
    };
    match in_context(&with_nodes(&[SHARED]), config, before.unwrap_or(pod), validation) {
        Some(Ok(warnings)) => warnings.join("\n"),
        Some(Err(denial)) => format!("{}: {denial}", denial.code),
        None => String::new(),
    }
}

#[test]
fn validation_refuses_an_open_guard_and_nothing_else() {
    let stored = admit("", gpu_pod()).pod;
    let with = |patch: Value| {
        let mut pod = stored.clone();
        json_patch::merge(&mut pod, &patch);
        pod
    };
    assert_eq!(judge("", &stored, None), "");
    assert_eq!(
        judge("", &with(json!({"spec": {"runtimeClassName": null, "tolerations": null}})), None),
        ""
    );

    let annotated = with(json!({"metadata": {"annotations": {"nvidia.cdi.k8s.io": "a/b=all"}}}));
    for open in [gpu_pod(), setting(stored.clone(), "NVIDIA_NVSWITCH"), annotated.clone()] {
        assert!(judge("", &open, None).starts_with("unguarded: the pod missed"), "{open}");
        assert!(judge("admission: {mode: audit}", &open, None).starts_with("audit"));
        assert_eq!(judge("admission: {exemptNamespaces: [default]}", &open, None), "");
    }
    assert!(judge("admission: {memoryQuota: true}", &stored, None).contains("charged 8192 MiB"));

    assert!(judge("", &annotated, Some(&stored)).starts_with("unguarded: the annotation"));
    assert!(judge("admission: {mode: audit}", &annotated, Some(&stored)).contains("would refuse"));
    for (before, after) in
        [(&annotated, &annotated), (&annotated, &stored), (&gpu_pod(), &gpu_pod())]
    {
        assert_eq!(judge("", after, Some(before)), "", "a pod that exists is never trapped");
    }
}

#[test]
fn a_default_that_an_annotation_picks_again_is_no_change() {
    let mut pod = asking("nvidia.com/gpu0=1");
    let defaulted = "LimitRanger plugin set: nvidia.com/gpu0 request for container main";
    pod["metadata"] = json!({"annotations": {"nvidia.com/devices": "0,1", "kubernetes.io/limit-ranger": defaulted}});
    let limits =
        admit("devices: [{naming: both}]", pod).container(0)["resources"]["limits"].clone();
    assert_eq!(limits, json!({"nvidia.com/gpu0": "1", "nvidia.com/gpu1": "1"}));
}
