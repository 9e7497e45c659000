//! The gateway's own reader and writer, judged by prost's.

use bytes::Bytes;
use dinfer_core::error::Result;
use dinfer_core::gateway::protobuf::{parse_request, write_reply};
use dinfer_core::proto::inference::model_infer_request::InferInputTensor;
use dinfer_core::proto::inference::{
    InferTensorContents, ModelInferRequest, ModelInferResponse, ModelStreamInferResponse,
};
use dinfer_core::tensor::{DType, Scalar, Tensor};
use fastrand::Rng;
use prost::Message;

use crate::support::{
    Served, assert_refused, block_on, dtypes, measuring_memory, random_shape, random_tensor, tensor,
};

pub fn message(x: &Tensor) -> ModelInferRequest {
    let input = InferInputTensor {
        name: "x".into(),
        datatype: x.dtype().datatype().into(),
        shape: x.shape().iter().map(|size| *size as i64).collect(),
        ..Default::default()
    };
    let (inputs, raw_input_contents) = (vec![input], vec![x.data().clone()]);
    ModelInferRequest { model_name: "m".into(), inputs, raw_input_contents, ..Default::default() }
}

/// A type that has no field stays raw.
pub fn typed_message(x: &Tensor) -> ModelInferRequest {
    let (mut message, mut contents) = (message(x), InferTensorContents::default());
    let wholes = || {
        x.scalars().filter_map(|value| if let Scalar::Whole(number) = value { Some(number) } else { None })
    };
    match x.dtype() {
        DType::Bool => contents.bool_contents = x.data().iter().map(|byte| *byte != 0).collect(),
        DType::Int8 | DType::Int16 | DType::Int32 => {
            contents.int_contents = wholes().map(|n| n as i32).collect()
        }
        DType::UInt8 | DType::UInt16 | DType::UInt32 => {
            contents.uint_contents = wholes().map(|n| n as u32).collect()
        }
        DType::Int64 => contents.int64_contents = wholes().map(|n| n as i64).collect(),
        DType::UInt64 => contents.uint64_contents = wholes().map(|n| n as u64).collect(),
        DType::Float32 => {
            contents.fp32_contents = x.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
        }
        DType::Float64 => {
            contents.fp64_contents = x.data().as_chunks().0.iter().copied().map(f64::from_le_bytes).collect()
        }
        DType::String => contents.bytes_contents = x.strings().map(Bytes::copy_from_slice).collect(),
        _ => return message,
    }
    (message.inputs[0].contents, message.raw_input_contents) = (Some(contents), Vec::new());
    message
}

fn infer(served: &Served, message: &ModelInferRequest) -> Result<Vec<Tensor>> {
    served.infer(parse_request(message.encode_to_vec().into())?)
}

#[test]
fn every_datatype_comes_back_raw_with_its_own_id_and_shape() {
    let random = &mut Rng::with_seed(0);
    for dtype in dtypes() {
        let served = Served::plain(dtype);
        for _ in 0..40 {
            let (shape, on_stream) = (random_shape(random), random.bool());
            let x = random_tensor(random, dtype, &shape);
            let mut sent = if random.bool() { message(&x) } else { typed_message(&x) };
            sent.id = "é".repeat(random.usize(..100));
            let inference = served.begin(parse_request(sent.encode_to_vec().into()).unwrap());
            let bytes = block_on(inference.run(|reply| Ok(write_reply(reply, on_stream).concat()))).unwrap();
            let reply = match on_stream {
                true => ModelStreamInferResponse::decode(&*bytes).unwrap().infer_response.unwrap(),
                false => ModelInferResponse::decode(&*bytes).unwrap(),
            };
            assert_eq!(reply.parameters.contains_key("triton_final_response"), on_stream);
            assert_eq!((&*reply.model_name, &*reply.model_version, &reply.id), ("m", "1", &sent.id));
            let (input, output) = (&sent.inputs[0], &reply.outputs[0]);
            assert_eq!((&output.datatype, &output.shape), (&input.datatype, &input.shape));
            assert_eq!(reply.raw_output_contents, [x.data()]);
        }
    }
}

#[test]
fn raw_tensors_are_not_copied_and_fields_come_in_any_order() {
    let x = tensor(DType::Int8, &[2, 3], vec![5; 6]);
    let unpacked_shape = b"\x2a\x0d\x18\x02\x0a\x01x\x18\x03\x12\x04INT8";
    let unknown = b"\x78\x01\x7d1234\x7912345678\x7a\x01!";
    let bytes = Bytes::from(
        [b"\x3a\x06", &x.data()[..], b"\x0a\x01?", unknown, unpacked_shape, b"\x0a\x01m"].concat(),
    );
    assert_eq!(ModelInferRequest::decode(bytes.clone()).unwrap(), message(&x));
    let request = parse_request(bytes.clone()).unwrap();
    assert_eq!(request.raw[0].as_ptr(), bytes[2..].as_ptr());
    assert_eq!(Served::plain(DType::Int8).infer(request).unwrap(), [x]);
}

#[test]
fn booleans_are_made_0_or_1() {
    let answer = infer(&Served::plain(DType::Bool), &message(&tensor(DType::Bool, &[2], vec![7, 0])));
    assert_eq!(answer.unwrap()[0].data()[..], [1, 0]);
}

#[test]
fn wrong_inputs_have_their_sentences() {
    type Change = fn(&mut ModelInferRequest);
    let served = Served::plain(DType::Int8);
    let changes: [(Change, &str); 11] = [
        (|sent| sent.model_name = "n".into(), "Request for unknown model"),
        (|sent| sent.model_version = "2".into(), "has no version '2'"),
        (|sent| sent.inputs.clear(), "lacks the input 'x'"),
        (|sent| sent.inputs[0].name = "y".into(), "has no input 'y'"),
        (|sent| sent.inputs[0].datatype = "FP32".into(), "expected INT8"),
        (|sent| sent.inputs[0].shape = vec![1; 65], "which is invalid"),
        (|sent| sent.inputs[0].shape = vec![3], "expected 3 values in int_contents"),
        (|sent| sent.inputs[0].contents.as_mut().unwrap().int_contents[1] = 128, "128 is outside the range"),
        (|sent| sent.inputs.push(sent.inputs[0].clone()), "is given twice"),
        (|sent| sent.raw_input_contents = vec![Bytes::new(); 2], "this has 2 for 1 inputs"),
        (|sent| sent.raw_input_contents = vec![Bytes::new()], "takes no typed contents"),
    ];
    for (change, words) in changes {
        let mut sent = typed_message(&tensor(DType::Int8, &[2], vec![1, 2]));
        change(&mut sent);
        assert_refused(infer(&served, &sent), words);
    }
    assert_eq!(served.queued(), 0);
}

#[test]
fn a_shape_that_the_data_does_not_fill_takes_no_memory() {
    let sizes = [i64::MIN, -1, 0, 2, 1 << 19, 1 << 27, 1 << 31, (1 << 32) + 1, 1 << 62, i64::MAX];
    for dtype in [DType::Int8, DType::Float32, DType::String] {
        let (served, x) = (Served::plain(dtype), random_tensor(&mut Rng::with_seed(0), dtype, &[1]));
        for mut sent in [message(&x), typed_message(&x)] {
            for shape in sizes.iter().flat_map(|rows| sizes.map(|width| [*rows, width])) {
                sent.inputs[0].shape = shape.into();
                let (outcome, largest) = measuring_memory(|| infer(&served, &sent));
                assert!(outcome.is_err() && largest < 1 << 16, "{dtype:?} {shape:?} took {largest}");
                served.gateway.take_ended(); // or the log's list would grow
            }
        }
    }
}

#[test]
fn countless_empty_fields_take_little_memory() {
    for field in [b"\x2a\0", b"\x32\0", b"\x3a\0"] {
        let bytes = Bytes::from([b"\x0a\x01m", &field.repeat(100_000)[..]].concat());
        let (request, largest) = measuring_memory(|| parse_request(bytes).unwrap());
        assert!(Served::plain(DType::Int8).infer(request).is_err() && largest < 2 << 20);
    }
}
