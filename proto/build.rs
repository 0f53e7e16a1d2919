//! Compiles the API with protox, so that no protoc is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=api");
    let files = protox::compile(
        ["deviceplugin.proto", "dra.proto", "health.proto", "registration.proto"],
        ["api"],
    )?;
    tonic_prost_build::configure().btree_map(".").compile_fds(files)?;
    let files = protox::compile(["health_v1.proto", "health_v1alpha1.proto"], ["api"])?;
    let builder = tonic_prost_build::configure().build_client(false);
    builder.extern_path(".drahealth", "crate::dra_health").compile_fds(files)?;
    Ok(())
}
