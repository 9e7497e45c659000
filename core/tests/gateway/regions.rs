use std::fs;

use dinfer_core::gateway::regions::{Region, Regions};
use dinfer_core::gateway::request::{Parameter, Parameters, REGION};
use dinfer_core::tensor::DType;

use crate::support::{Served, assert_refused, request, tensor};

struct Shared(String);

impl Shared {
    fn named(name: &str) -> Self {
        Self(format!("/dev/shm/gateway-test-{}-{name}", std::process::id()))
    }

    fn region(&self, offset: u64, byte_size: u64) -> Region {
        Region { name: "r".into(), key: self.0.replace("/dev/shm", ""), offset, byte_size }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn window(offset: u64, size: u64) -> Parameters {
    let mut parameters = Parameters::default();
    parameters.set(REGION, Parameter::Text("r".into()));
    parameters.set("shared_memory_offset", Parameter::Whole(offset.into()));
    parameters.set("shared_memory_byte_size", Parameter::Whole(size.into()));
    parameters
}

#[test]
fn a_tensor_stays_within_its_window() {
    let (file, served) = (Shared::named("windows"), Served::plain(DType::Int8));
    fs::write(&file.0, "_ab....").unwrap();
    served.gateway.regions.register(file.region(1, 5)).unwrap();
    let infer = |input, output| {
        let mut request = request(&[("x", &tensor(DType::Int8, &[2], vec![0; 2]))], &["x"]);
        (request.inputs[0].parameters, request.outputs[0].parameters, request.raw) =
            (input, output, Vec::new());
        served.infer(request)
    };
    infer(window(0, 2), window(3, 2)).unwrap();
    assert_refused(infer(window(0, 2), window(4, 2)), "needs 6 bytes");
    assert_refused(infer(window(0, 2), window(4, 1)), "its shared memory has 1");
    assert_refused(infer(window(u64::MAX, 2), window(3, 2)), "needs 18446744073709551617 bytes");
    assert_eq!(fs::read(&file.0).unwrap(), b"_ab.ab.");
    fs::write(&file.0, "_ab").unwrap();
    assert_refused(infer(window(0, 2), window(3, 2)), "has shrunk");
}

#[test]
fn a_region_is_part_of_a_plain_file_in_shared_memory() {
    let (file, link, regions) = (Shared::named("file"), Shared::named("link"), Regions::new(true));
    fs::write(&file.0, "12345").unwrap();
    std::os::unix::fs::symlink(&file.0, &link.0).unwrap();
    assert_refused(Regions::new(false).register(file.region(0, 5)), "--allow-client-shm");
    assert_refused(regions.register(link.region(0, 5)), "Cannot open");
    assert_refused(regions.register(file.region(1, u64::MAX)), "which has 5");
    for start in ["../shm".into(), "/".repeat(1000)] {
        let region = file.region(0, 5);
        assert_refused(regions.register(Region { key: start + &region.key, ..region }), "A key is a name");
    }
    assert!(regions.status("").unwrap().is_empty());
}
