//! Mutations of good input, for all that reads a client's bytes. DINFER_FUZZ_ROUNDS raises their number.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use dinfer_core::error::{Code, Result};
use dinfer_core::gateway::grpc::{INFER, STREAM_INFER};
use dinfer_core::gateway::protobuf::{parse_request, write_reply};
use dinfer_core::proto::inference::infer_parameter::ParameterChoice;
use dinfer_core::proto::inference::model_infer_request::InferRequestedOutputTensor;
use dinfer_core::proto::inference::{InferParameter, ModelInferRequest};
use dinfer_core::server::grpc::parse_timeout;
use dinfer_core::tensor::Tensor;
use fastrand::Rng;
use prost::Message;
use serde_json::{Value, json};

use crate::compression::CODINGS;
use crate::frames::{DATA, RST_STREAM, filtered, random_connection};
use crate::ports::{BODY, Ports, framed, of_size};
use crate::protobuf::{message, typed_message};
use crate::support::{
    PATIENCE, Served, block_on, dtypes, measuring_memory, random_shape, random_tensor, wait_until,
};

const KEYS: [&str; 7] = [
    "priority",
    "timeout",
    "classification",
    "sequence_id",
    "sequence_end",
    "binary_data",
    "shared_memory_region",
];
const NUMBERS: [i64; 7] = [i64::MIN, -1, 0, 1, 2, 1 << 32, i64::MAX];
const WORDS: [&[u8]; 16] = [
    b"[",
    b"]",
    b"{}",
    b",",
    b"\"",
    b"-",
    b"0",
    b"null",
    b"NaN",
    b"e999",
    b"\\ud800",
    b"[],",
    b"4294967296",
    b"9223372036854775807",
    b"\xff\xff\xff\xff\x0f",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
];

/// Each round's number is its seed.
fn fuzz(mut round: impl FnMut(&mut Rng)) {
    for seed in 0..std::env::var("DINFER_FUZZ_ROUNDS").map_or(1000, |rounds| rounds.parse().unwrap()) {
        let (outcome, largest) =
            measuring_memory(|| catch_unwind(AssertUnwindSafe(|| round(&mut Rng::with_seed(seed)))));
        assert!(outcome.is_ok(), "seed {seed} failed");
        assert!(largest <= 1 << 20, "seed {seed} took {largest} bytes at once");
    }
}

fn mutated(bytes: impl Into<Vec<u8>>, random: &mut Rng) -> Vec<u8> {
    let mut bytes = bytes.into();
    for _ in 0..random.choice([0, 1, 1, 1, 2, 5]).unwrap() {
        let start = random.usize(..=bytes.len());
        let end = bytes.len().min(start + random.choice([0, 1, 1, 3, 20]).unwrap());
        let old = bytes[start..end].to_vec();
        let new = match random.u8(..6) {
            0 => Vec::new(),
            1 => old.repeat(2),
            2 => random.choice(WORDS).unwrap().into(),
            3 => old.iter().map(|byte| byte ^ (1 << random.u8(..8))).collect(),
            4 => old.iter().map(|byte| byte.wrapping_add(1)).collect(),
            _ => old.iter().map(|_| random.u8(..)).collect(),
        };
        bytes.splice(start..end, new);
    }
    bytes
}

fn models() -> Vec<Served> {
    dtypes().map(Served::plain).collect()
}

fn random_input<'a>(models: &'a [Served], random: &mut Rng) -> (&'a Served, Tensor) {
    let (place, shape) = (random.usize(..models.len()), random_shape(random));
    (&models[place], random_tensor(random, dtypes().nth(place).unwrap(), &shape))
}

fn assert_no_fault<T>(served: &Served, outcome: Result<T>) {
    if let Err(error) = outcome {
        assert!(error.code != Code::Internal && error.text.len() < 3000, "{error}");
    }
    assert_eq!(served.queued(), 0);
}

#[test]
fn protobuf_requests() {
    let models = models();
    fuzz(|random| {
        let (served, x) = random_input(&models, random);
        let mut sent = if random.bool() { message(&x) } else { typed_message(&x) };
        let [own, of_output] = [(); 2].map(|()| {
            let parameter_choice = Some(ParameterChoice::Int64Param(random.choice(NUMBERS).unwrap()));
            [(random.choice(KEYS).unwrap().into(), InferParameter { parameter_choice })].into()
        });
        sent.parameters = own;
        sent.outputs.push(InferRequestedOutputTensor { name: "x".into(), parameters: of_output });
        if random.u8(..8) == 0 {
            sent.inputs[0].shape.push(random.choice(NUMBERS).unwrap());
        }
        let bytes = Bytes::from(mutated(sent.encode_to_vec(), random));
        let Ok(request) = parse_request(bytes.clone()) else {
            return assert_ne!(bytes, sent.encode_to_vec());
        };
        if let Ok(judged) = ModelInferRequest::decode(bytes) {
            assert_eq!((&request.model, &request.id), (&judged.model_name, &judged.id));
            assert_eq!(request.raw, judged.raw_input_contents);
            let inputs = request.inputs.iter().map(|input| (&input.name, &input.shape));
            assert!(inputs.eq(judged.inputs.iter().map(|input| (&input.name, &input.shape))));
        }
        assert_no_fault(served, block_on(served.begin(request).run(|reply| Ok(write_reply(reply, true)))));
    });
}

#[test]
fn json_requests() {
    let models = models();
    fuzz(|random| {
        let (served, x) = random_input(&models, random);
        let parameters = json!({random.choice(KEYS).unwrap(): random.choice(NUMBERS)});
        let mut input = json!({"name": "x", "datatype": x.dtype().datatype(), "shape": x.shape()});
        let mut binary = Vec::new();
        if random.bool() {
            input["parameters"] = json!({"binary_data_size": x.data().len()});
            binary = mutated(x.data().clone(), random);
        } else {
            input["data"] = crate::json::nested(&crate::json::values_of(&x), x.shape());
        }
        let outputs = json!([{"name": "x", "parameters": parameters}]);
        let mut text = json!({"inputs": [input], "outputs": outputs, "parameters": parameters}).to_string();
        if random.bool() {
            let first = format!(r#"[{{"shape":{},"datatype":"{}","#, json!(x.shape()), x.dtype().datatype());
            text = text.replacen("[{", &first, 1);
        }
        let text = mutated(text, random);
        let outcome = crate::json::parse(&text, &binary, random.bool());
        match (&outcome, serde_json::from_slice::<Value>(&text)) {
            (Err(error), Ok(_)) => assert!(!error.text.contains("not valid JSON"), "{error}"),
            (Ok(_), Err(_)) => {
                // What is skipped is not decoded, and Python's words for numbers are taken.
                let text = String::from_utf8_lossy(&text).replace("NaN", "0");
                assert!(
                    serde_json::from_str::<Value>(&text).err().is_none_or(|error| {
                        ["range", "surrogate", "hex escape"]
                            .iter()
                            .any(|word| error.to_string().contains(word))
                    }),
                    "{text}"
                );
            }
            _ => {}
        }
        assert_no_fault(served, outcome.and_then(|request| crate::json::answer(served, request)));
    });
}

#[test]
fn http2_frames() {
    fuzz(|random| {
        let bytes = mutated(random_connection(random).0, random);
        let seen = filtered(&bytes, random);
        assert_eq!(seen, filtered(&bytes, random));
        assert!(bytes.len() - seen.len() < 9, "only a last header that is cut short may be lost");
        assert!(
            bytes.iter().zip(&seen).all(|(sent, seen)| sent == seen || [DATA, RST_STREAM].contains(sent))
        );
    });
}

#[test]
fn compressed_messages() {
    let plain = Bytes::from(BODY.repeat(20));
    let packed = CODINGS.map(|coding| (coding, coding.pack(std::slice::from_ref(&plain)).unwrap()));
    fuzz(|random| {
        let ((coding, packed), limit) = (random.choice(&packed).unwrap(), random.usize(1000..3000));
        if let Ok(unpacked) = coding.unpack(&mutated(packed.clone(), random), limit, None) {
            assert!(unpacked.len() <= limit && unpacked == plain);
        }
    });
}

#[test]
fn timeouts() {
    fuzz(|random| {
        let text = mutated(
            format!(
                "{}{}",
                random.u32(..100_000_000),
                random.choice(b"HMSmun").map(|unit| *unit as char).unwrap()
            ),
            random,
        );
        let is_valid = text.split_last().is_some_and(|(unit, digits)| {
            b"HMSmun".contains(unit)
                && (1..=8).contains(&digits.len())
                && digits.iter().all(u8::is_ascii_digit)
        });
        assert_eq!(parse_timeout(&text).is_some(), is_valid);
    });
}

#[test]
fn headers_and_framing() {
    let ports = Ports::new(PATIENCE);
    let (channel, mut connection) = (ports.channel(), ports.connection());
    let printable = |good: &str, random: &mut Rng| -> String {
        mutated(good, random).into_iter().filter(u8::is_ascii_graphic).map(char::from).collect()
    };
    fuzz(|random| {
        let (name, good) = random
            .choice([
                ("inference-header-content-length", "66"),
                ("content-encoding", "gzip"),
                ("accept-encoding", "deflate"),
                ("authorization", "Basic dTpw"),
                ("origin", "http://test"),
                ("grpc-timeout", "10S"),
                ("grpc-encoding", "gzip"),
            ])
            .unwrap();
        let value = printable(good, random);
        if name.starts_with("grpc") {
            let method = random.choice([INFER, STREAM_INFER]).unwrap();
            let (status, answers) =
                channel.call(method, &[(name, &value)], mutated(framed(0, &of_size(3)), random));
            assert!(method == STREAM_INFER || answers.len() == usize::from(status == 0));
        } else {
            let (status, _) =
                connection.post("/m/infer", &format!("{name}: {value}\r\n"), &mutated(BODY, random));
            assert!(status < 500);
        }
    });
    assert_eq!(channel.call(INFER, &[], framed(0, &of_size(3))).0, 0);
    wait_until(|| ports.served.queued() == 0);
}
