use std::time::{Duration, Instant};

use bytes::Bytes;
use dinfer_core::gateway::admission::Admission;
use dinfer_core::gateway::inference::Settings;
use dinfer_core::gateway::{json, protobuf};
use dinfer_core::tensor::{DType, Name};
use fastrand::Rng;

use crate::protobuf::message;
use crate::support::{Served, assert_refused, request, settings, tensor};

#[test]
fn the_queue_is_bounded_in_count_and_in_bytes() {
    let (mut admission, model, now) = (Admission::new(2, 100), Name::from("m"), Instant::now());
    let large = admission.enter(&model, 150, 1, None, now).unwrap(); // alone, any size is taken
    assert_refused(admission.enter(&model, 1, 1, None, now), "100 bytes");
    admission.leave(&large, None, now);
    for _ in 0..2 {
        admission.enter(&model, 1, 1, None, now).unwrap();
    }
    assert_refused(admission.enter(&model, 1, 1, None, now), "2 requests");
    assert_eq!((admission.requests, admission.refused), (2, 2));
}

#[test]
fn each_model_has_its_share_whatever_the_others_do() {
    for seed in 0..100 {
        let (random, now) = (&mut Rng::with_seed(seed), Instant::now());
        let models: Vec<Name> = (0..random.usize(1..5)).map(|number| number.to_string().into()).collect();
        let (most, most_bytes) = (random.usize(8..40), random.usize(200..2000));
        let (mut admission, mut held) = (Admission::new(most, most_bytes), Vec::new());
        admission.share_among(&models);
        for _ in 0..300 {
            let (model, bytes) = (random.usize(..models.len()) * random.usize(..2), random.usize(..100));
            let own = held.iter().filter(|(owner, _, _)| *owner == model);
            let (count, size) = own.fold((1, bytes), |(count, size), (_, more, _)| (count + 1, size + more));
            match admission.enter(&models[model], bytes, 1, None, now) {
                Ok(ticket) => held.push((model, bytes, ticket)),
                Err(_) => assert!(count > most / 2 / models.len() || size > most_bytes / 2 / models.len()),
            }
            assert!(
                held.len() <= most && held.iter().map(|(_, bytes, _)| bytes).sum::<usize>() <= most_bytes
            );
            match random.u8(..10) {
                0 => admission.share_among(&models),
                1..4 if !held.is_empty() => {
                    admission.leave(&held.swap_remove(random.usize(..held.len())).2, None, now)
                }
                _ => {}
            }
            assert_eq!(admission.requests, held.len());
        }
    }
}

#[test]
fn no_place_is_lost_as_models_come_and_go() {
    let (random, now) = (&mut Rng::with_seed(0), Instant::now());
    let models = ["a", "b", "c"].map(Name::from);
    let (mut admission, mut held) = (Admission::new(24, 1000), Vec::new());
    for _ in 0..5000 {
        match random.u8(..10) {
            0 => admission.share_among(&models[..random.usize(..=3)]),
            1..5 if !held.is_empty() => {
                admission.leave(&held.swap_remove(random.usize(..held.len())), None, now)
            }
            _ => held.extend(admission.enter(&models[random.usize(..3)], random.usize(..90), 1, None, now)),
        }
    }
    held.iter().for_each(|ticket| admission.leave(ticket, None, now));
    admission.share_among(&models[..1]);
    assert_eq!((0..99).filter(|_| admission.enter(&models[0], 40, 1, None, now).is_ok()).count(), 24);
}

#[test]
fn a_request_that_would_expire_in_the_queue_is_refused() {
    let (mut admission, model, mut now) = (Admission::new(1000, 1000), Name::from("m"), Instant::now());
    let (run, second) = (Duration::from_millis(125), Duration::from_secs(1));
    for number in 0..16 {
        let ticket = admission.enter(&model, 0, 1, None, now).unwrap();
        let run = if number == 15 { 64 * run } else { run }; // one long run says nothing of the rest
        now += run;
        admission.leave(&ticket, Some(run), now);
    }
    for _ in 0..5 {
        admission.enter(&model, 0, 1, Some(now + second), now).unwrap();
    }
    assert_refused(admission.enter(&model, 0, 1, Some(now + second), now), "about 0.75");
    admission.enter(&model, 0, 1, Some(now + 2 * second), now).unwrap();
}

#[test]
fn all_that_a_waiting_request_keeps_counts() {
    let served = Served::new(&[("x", DType::Int8)], None, Settings { max_queue_bytes: 1000, ..settings() });
    let (x, padding) = (tensor(DType::Int8, &[1], vec![1]), "p".repeat(2000));
    let _first = served.begin(request(&[("x", &x)], &[]));
    served.infer(request(&[("x", &x)], &[])).unwrap();

    let mut padded = message(&x);
    padded.parameters.insert(padding.clone(), Default::default());
    let by_grpc = protobuf::parse_request(prost::Message::encode_to_vec(&padded).into()).unwrap();
    let input = r#""inputs":[{"name":"x","datatype":"INT8","shape":[1],"#;
    let by_rest = |text: String, binary: &str| {
        json::parse_request(Bytes::from(text.clone() + binary), text.len(), false).unwrap()
    };
    let binary =
        by_rest(format!(r#"{{"p":"{padding}",{input}"parameters":{{"binary_data_size":1}}}}]}}"#), "1");
    let named = by_rest(format!(r#"{{"id":"{padding}",{input}"data":[1]}}]}}"#), "");
    for mut request in [by_grpc, binary, named] {
        request.model = "m".into();
        assert_refused(served.infer(request), "1000 bytes");
    }
    assert_eq!(served.queued(), 1);
}
