use dinfer_core::error::Result;
use dinfer_core::gateway::request::Parameter;
use dinfer_core::tensor::{DType, Scalar, Tensor};
use fastrand::Rng;

use crate::support::{Served, assert_refused, dtypes, random_tensor, request, tensor};

fn classify(x: &Tensor, count: u64) -> Result<(Vec<usize>, Vec<String>)> {
    let mut request = request(&[("x", x)], &["x"]);
    request.outputs[0].parameters.set("classification", Parameter::Whole(count.into()));
    let classes = Served::plain(x.dtype()).infer(request)?.remove(0);
    Ok((classes.shape().into(), classes.strings().map(|text| String::from_utf8_lossy(text).into()).collect()))
}

#[test]
fn classes_have_their_value_index_and_label() {
    let values = [0.5, f32::NAN, f32::INFINITY, 0.5, -1.25];
    let x = tensor(DType::Float32, &[5], values.map(f32::to_le_bytes).concat());
    let expected = ["inf:2", "0.500000:0:cat", "0.500000:3", "-1.250000:4", "nan:1:dog"];
    assert_eq!(classify(&x, u64::MAX).unwrap(), (vec![5], expected.map(String::from).into()));
}

#[test]
fn they_are_the_first_of_a_stable_sort_of_each_row() {
    let random = &mut Rng::with_seed(0);
    let rank = |value: Scalar| match value {
        Scalar::Bool(flag) => (false, -i128::from(flag), 0.0),
        Scalar::Whole(number) => (false, -number, 0.0),
        Scalar::Real(number) if number.is_nan() => (true, 0, 0.0),
        Scalar::Real(number) => (false, 0, -number),
    };
    for dtype in dtypes().filter(|dtype| *dtype != DType::String) {
        for width in [1, 7, 2500] {
            let (x, count) = (random_tensor(random, dtype, &[2, width]), random.usize(1..400));
            let (ranks, mut expected) = (x.scalars().map(rank).collect::<Vec<_>>(), Vec::new());
            for row in ranks.chunks(width) {
                let mut order: Vec<_> = (0..width).collect();
                order.sort_by(|one, other| row[*one].partial_cmp(&row[*other]).unwrap());
                expected.extend(order.into_iter().take(count));
            }
            let (shape, classes) = classify(&x, count as u64).unwrap();
            let indices: Vec<usize> =
                classes.iter().map(|class| class.split(':').nth(1).unwrap().parse().unwrap()).collect();
            assert_eq!((shape, indices), (vec![2, count.min(width)], expected), "{dtype:?}");
        }
    }
}

#[test]
fn empty_tensors_have_none_and_the_rest_have_limits() {
    for (shape, expected) in [([1 << 29, 0], [1 << 29, 0]), ([0, 1 << 29], [0, 3])] {
        assert_eq!(
            classify(&tensor(DType::Int8, &shape, Vec::new()), 3).unwrap(),
            (expected.into(), Vec::new())
        );
    }
    assert_refused(
        classify(&tensor(DType::Int8, &[300_000, 1], vec![0; 300_000]), 1),
        "At most 262144 classes",
    );
    assert_refused(classify(&tensor(DType::String, &[1], vec![0; 4]), 1), "holds strings");
}
