//! Generates the messages of the protocols from `protos/`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../protos");
    let descriptors = protox::compile(["inference.proto", "link.proto"], ["../protos"])?;
    prost_build::Config::new().bytes(["."]).compile_fds(descriptors)?;
    Ok(())
}
