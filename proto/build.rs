//! Generates the gRPC code from the `.proto` files. It uses protox, so building needs no `protoc`.

const CONTRACTS: [&str; 6] = [
    "cri.proto",
    "csi.proto",
    "csi_v0.proto",
    "deviceplugin.proto",
    "pluginregistration.proto",
    "podresources.proto",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(CONTRACTS, ["proto"])?;
    tonic_prost_build::configure().build_transport(false).compile_fds(descriptors)?;
    Ok(())
}
