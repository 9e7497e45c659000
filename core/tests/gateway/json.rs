use dinfer_core::error::{Error, Result};
use dinfer_core::gateway::json::{binary_choices, parse_request, write_reply};
use dinfer_core::gateway::request::Request;
use dinfer_core::tensor::{DType, Scalar, Tensor, element_count, push_string};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::{
    Served, assert_refused, block_on, dtypes, measuring_memory, random_shape, random_tensor, request, tensor,
};

pub fn parse(text: &[u8], binary: &[u8], any_nesting: bool) -> Result<Request> {
    let request = parse_request([text, binary].concat().into(), text.len(), any_nesting)?;
    Ok(Request { model: "m".into(), ..request })
}

/// The JSON, and the bytes that follow it.
pub fn answer(served: &Served, request: Request) -> Result<(Vec<u8>, Vec<u8>)> {
    let is_binary = binary_choices(&request)?;
    let (text, blobs) =
        block_on(served.begin(request).run(|reply| write_reply(reply, &is_binary, |_| Ok(()))))?;
    Ok((text, blobs.concat()))
}

fn with_data(datatype: &str, shape: &str, data: &str, any_nesting: bool) -> Result<Request> {
    let text =
        format!(r#"{{"inputs":[{{"name":"x","datatype":"{datatype}","shape":{shape},"data":{data}}}]}}"#);
    parse(text.as_bytes(), &[], any_nesting)
}

/// Those that are not finite are null.
pub fn values_of(tensor: &Tensor) -> Vec<Value> {
    if tensor.dtype() == DType::String {
        return tensor.strings().map(|text| json!(str::from_utf8(text).unwrap())).collect();
    }
    let value = |scalar| match scalar {
        Scalar::Bool(flag) => json!(flag),
        Scalar::Whole(number) => json!(number),
        Scalar::Real(number) => json!(number),
    };
    tensor.scalars().map(value).collect()
}

pub fn nested(values: &[Value], shape: &[usize]) -> Value {
    let Some((rows, rest)) = shape.split_first() else { return values[0].clone() };
    (0..*rows).map(|row| nested(&values[row * element_count(rest)..], rest)).collect()
}

#[test]
fn text_is_reserved_before_it_is_written() {
    let mut strings = Vec::new();
    (0..128).for_each(|byte| push_string(&mut strings, &[byte; 1000]));
    for x in [
        tensor(DType::String, &[128], strings),
        tensor(
            DType::from_datatype("FP64").unwrap(),
            &[9000],
            (-f64::MIN_POSITIVE).to_le_bytes().repeat(9000),
        ),
    ] {
        let served = Served::plain(x.dtype());
        let write = |reserve: &mut dyn FnMut(usize) -> Result<()>| {
            let inference = served.begin(request(&[("x", &x)], &[]));
            measuring_memory(|| block_on(inference.run(|reply| write_reply(reply, |_| false, &mut *reserve))))
        };
        let mut reserved = 0;
        let (written, _) = write(&mut |bytes| {
            reserved += bytes;
            Ok(())
        });
        assert!((reserved * 9 / 10..reserved + 200).contains(&written.unwrap().0.len()));
        let (refused, largest) = write(&mut |_| Err(Error::limit("no room")));
        assert_refused(refused, "no room");
        assert!(largest < 50_000);
    }
}

#[test]
fn every_datatype_is_read_and_written_exactly() {
    let random = &mut Rng::with_seed(0);
    for dtype in dtypes() {
        let (served, datatype) = (Served::plain(dtype), dtype.datatype());
        for _ in 0..60 {
            let shape = random_shape(random);
            let x = random_tensor(random, dtype, &shape);
            let values = values_of(&x);
            if values.contains(&Value::Null) {
                continue;
            }
            let data = if random.bool() { json!(values) } else { nested(&values, &shape) };
            let request = with_data(datatype, &json!(shape).to_string(), &data.to_string(), random.bool());
            assert_eq!(request.unwrap().raw, [x.data()], "{datatype} {data}");

            // Its keys are sorted, so the data come before their type.
            let inputs = json!([{"name": "x", "datatype": datatype, "shape": shape, "data": data}]);
            let text = format!("{:#}", json!({"id": "é\"", "inputs": inputs, "outputs": null}));
            let (text, binary) = answer(&served, parse(text.as_bytes(), &[], false).unwrap()).unwrap();
            let outputs = json!([{"name": "x", "datatype": datatype, "shape": shape, "data": values}]);
            let expected = json!({"id": "é\"", "model_name": "m", "model_version": "1", "outputs": outputs});
            // Both pass through the reader, which may be off by a last digit.
            let read = |text: &[u8]| serde_json::from_slice::<Value>(text).unwrap();
            assert_eq!((read(&text), binary), (read(expected.to_string().as_bytes()), Vec::new()));
        }
    }
}

#[test]
fn every_datatype_travels_as_binary_data() {
    for dtype in dtypes() {
        let x = random_tensor(&mut Rng::with_seed(0), dtype, &[2, 3]);
        let parameters = json!({"binary_data_size": x.data().len()});
        let described =
            json!([{"name": "x", "datatype": dtype.datatype(), "shape": [2, 3], "parameters": parameters}]);
        let text = json!({"inputs": described, "parameters": {"binary_data_output": true}}).to_string();
        let request = parse(text.as_bytes(), x.data(), false).unwrap();
        let (reply, binary) = answer(&Served::plain(dtype), request).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&reply).unwrap()["outputs"], described);
        assert_eq!(binary, *x.data());
        assert_refused(parse(text.as_bytes(), &x.data()[1..], false), "bytes left for the input 'x'");
        assert_refused(parse(text.as_bytes(), &[x.data(), &b"!"[..]].concat(), false), "belong to no input");
    }
}

#[test]
fn values_that_json_lacks_have_pythons_words() {
    for dtype in [DType::Float16, DType::BFloat16, DType::Float32, DType::Float64] {
        let data = "[NaN,Infinity,-Infinity,-0.0]";
        let request = with_data(dtype.datatype(), "[4]", data, false).unwrap();
        assert!(String::from_utf8(answer(&Served::plain(dtype), request).unwrap().0).unwrap().contains(data));
    }
    let request =
        crate::support::request(&[("x", &tensor(DType::String, &[1], &b"\x01\0\0\0\xff"[..]))], &[]);
    assert_refused(answer(&Served::plain(DType::String), request), "is not UTF-8 text");
}

#[test]
fn wrong_data_has_its_sentence() {
    let huge = format!("1{}", "0".repeat(400));
    for (datatype, shape, data, words) in [
        ("INT8", "[1]", "[128]", "that INT8 cannot"),
        ("UINT8", "[1]", "[-1]", "that UINT8 cannot"),
        ("INT64", "[1]", "[9223372036854775808]", "that INT64 cannot"),
        ("UINT64", "[1]", "[18446744073709551616]", "that UINT64 cannot"),
        ("INT64", "[]", &huge, "that INT64 cannot"),
        ("FP16", "[1]", "[65520]", "that FP16 cannot"),
        ("FP32", "[1]", "[1e39]", "that FP32 cannot"),
        ("FP32", "[1]", "[-1e999]", "that FP32 cannot"),
        ("FP64", "[]", &huge, "that FP64 cannot"),
        ("INT32", "[1]", "[1.0]", "holds 1.0, which is no INT32"),
        ("INT32", "[1]", "[-Infinity]", "holds -Infinity"),
        ("FP32", "[1]", "[true]", "holds true"),
        ("FP32", "[1]", "[null]", "holds null"),
        ("FP32", "[1]", "[{}]", "holds an object"),
        ("FP32", "[1]", "[[1]]", "holds a list"),
        ("BOOL", "[1]", "[1]", "holds 1"),
        ("BYTES", "[1]", "[1]", "holds 1"),
        ("BYTES", "[1]", r#"["\ud800"]"#, "not valid JSON"),
        ("FP8", "[1]", "[1]", "is none of BOOL"),
        ("FP32", "[2,2]", "[[1,2,3],[4]]", "neither flat nor nested"),
        ("FP32", "[2,1]", "[[1],2]", "neither flat nor nested"),
        ("FP32", "[2,1,2]", "[[1,2],[3,4]]", "neither flat nor nested"),
        ("FP32", "[2,2]", "[1,2,3]", "takes 4 values"),
        ("FP32", "[-1]", "[]", "whole numbers of 0 or more"),
    ] {
        assert_refused(with_data(datatype, shape, data, false), words);
    }
}

#[test]
fn any_depth_is_safe() {
    let deep = format!("{}1{}", "[".repeat(100_000), "]".repeat(100_000));
    assert_eq!(with_data("INT8", "[1]", &deep, true).unwrap().raw, [&[1][..]]);
    assert_refused(with_data("INT8", "[1]", &deep, false), "holds a list");
    assert_refused(with_data("INT8", &deep, "[1]", false), "nested too deeply");
    for text in [format!(r#"{{"unknown":{deep}}}"#), r#"{"a":"#.repeat(100_000), deep] {
        assert_refused(parse(text.as_bytes(), &[], false), "nested too deeply");
    }
}

#[test]
fn a_claim_takes_no_memory() {
    for shape in ["[134217728,2]", "[4611686018427387904,4]", "[9223372036854775807,9223372036854775807]"] {
        let (outcome, largest) = measuring_memory(|| with_data("FP32", shape, "[1]", false));
        assert_refused(outcome, "but the input 'x' has 1");
        assert!(largest <= 1 << 20);
    }
    let outputs = r#""outputs":[{"name":"x"}],"#.repeat(1000);
    assert_eq!(
        parse(format!(r#"{{{outputs}"inputs":[]}}"#).as_bytes(), &[], false).unwrap().outputs.len(),
        1
    );
}
