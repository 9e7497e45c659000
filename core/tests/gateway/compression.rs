use bytes::Bytes;
use dinfer_core::server::budget::{Limits, Totals};
use dinfer_core::server::compression::{Coding, Unpacking};
use fastrand::Rng;

use crate::support::{measuring_memory, random_bytes};

pub const CODINGS: [Coding; 2] = [Coding::Gzip, Coding::Deflate];

#[test]
fn the_limit_is_exact() {
    for coding in CODINGS {
        for length in [1, 1000, 1 << 20] {
            let plain = Bytes::from(vec![7; length]);
            let packed = coding.pack(&[plain.slice(..1), plain.slice(1..)]).unwrap();
            assert!(coding.unpack(&packed, length, None).is_ok_and(|unpacked| unpacked == plain));
            assert!(matches!(coding.unpack(&packed, length - 1, None), Err(Unpacking::TooLarge(_))));
        }
    }
}

#[test]
fn a_message_that_swells_stops_at_its_limit_or_its_budget() {
    let bomb = Coding::Gzip.pack(&[vec![0; 1 << 16].into()]).unwrap().repeat(1 << 14);
    let (outcome, largest) = measuring_memory(|| Coding::Gzip.unpack(&bomb, 1000, None));
    assert!(matches!(outcome, Err(Unpacking::TooLarge(1001))) && largest < 1 << 18);
    let mut charge = Totals::new(Limits { requests: [1000; 2], answers: [0; 2] }).open().for_request();
    let (outcome, largest) = measuring_memory(|| Coding::Gzip.unpack(&bomb, 1 << 30, Some(&mut charge)));
    assert!(matches!(outcome, Err(Unpacking::Refused(_))) && largest <= 2 << 20);
}

#[test]
fn a_message_that_is_cut_short_is_damaged() {
    for coding in CODINGS {
        let packed = coding.pack(&[random_bytes(&mut Rng::with_seed(0), 100).into()]).unwrap();
        for length in 1..packed.len() {
            let outcome = coding.unpack(&packed[..length], 1000, None);
            assert!(matches!(outcome, Err(Unpacking::Damaged)), "{coding:?} at {length}");
        }
    }
}
