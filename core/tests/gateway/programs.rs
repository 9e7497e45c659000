//! Programs: their batches, their errors and their sequences.

use std::sync::Arc;
use std::time::Duration;

use dinfer_core::error::{Code, Error};
use dinfer_core::execution::program::Schedule;
use dinfer_core::gateway::json::generate;
use dinfer_core::gateway::models::Policy;
use dinfer_core::gateway::request::Parameter;
use parking_lot::Mutex;

use crate::pipelines::{Server, ask, one, stateful, step, x_of, ys_of};
use crate::support::{assert_refused, wait_until};

#[test]
fn each_request_of_a_batch_has_its_own_answer_and_is_run_once() {
    let (mut server, batches) = (Server::new(), Arc::<Mutex<Vec<usize>>>::default());
    let (own, policy) = (batches.clone(), Policy { max_batch: Some(4), ..Policy::default() });
    server.program(
        "m",
        policy,
        Schedule { most_rows: 4, delay: Duration::from_secs(60), ..Schedule::default() },
        move |requests| {
            own.lock().push(requests.len());
            for request in requests {
                match x_of(request) {
                    1 => request.end(Err(Error::unavailable("Its own words.").answered())),
                    2 => {}
                    x => request.end(Ok(one("y", x))),
                }
            }
            Err(Error::internal("It raised."))
        },
    );
    let [plain, refused, left] = [&[7, 7][..], &[1], &[2]].map(|x| server.start(ask("m", x))).map(ys_of);
    assert_eq!(plain.unwrap(), [7]);
    assert_refused(refused, "Its own words.");
    assert_refused(left, "It raised.");
    assert_eq!(*batches.lock(), [3]);
    assert_eq!(
        Vec::from_iter(server.gateway.find("m", "").unwrap().statistics.lock().runs.keys().copied()),
        [4]
    );
    assert_refused(server.run(ask("m", &[0; 5])), "must be at most 4");
}

#[test]
fn a_request_that_its_program_drops_fails() {
    let mut server = Server::new();
    server.program("m", Policy::default(), Schedule::default(), |_| Ok(()));
    assert_refused(server.run(ask("m", &[0])), "dropped the request");
}

#[test]
fn a_sequence_waits_for_a_slot_and_outlives_its_programs_errors() {
    let mut server = Server::new();
    server.program("m", stateful(), Schedule { slots: 2, ..Schedule::default() }, |requests| {
        let request = &requests[0];
        request.end(if x_of(request) == 1 {
            Err(Error::input("No.").answered())
        } else {
            Ok(one("y", request.slot as u8))
        });
        Ok(())
    });
    assert_eq!([1, 2].map(|id| server.run(step("m", 0, id, true, false)).unwrap()), [[0], [1]]);
    let (gone, third) =
        (server.start(step("m", 0, 4, true, false)), server.start(step("m", 0, 3, true, false)));
    assert_refused(server.run(step("m", 1, 2, false, false)), "No.");
    gone.abort();
    wait_until(|| gone.is_finished());
    assert!(!third.is_finished());
    assert_eq!(server.run(step("m", 0, 2, false, true)).unwrap(), [1]);
    assert_eq!(ys_of(third).unwrap(), [1]);
    assert_eq!(server.run(ask("m", &[0])).unwrap_err().code, Code::InvalidArgument);
}

#[test]
fn a_sequence_comes_after_the_last_one_with_its_id() {
    let (mut server, order) = (Server::new(), Arc::<Mutex<Vec<u8>>>::default());
    let own = order.clone();
    server.program("m", stateful(), Schedule::default(), move |requests| {
        own.lock().push(x_of(&requests[0]));
        requests[0].end(Ok(one("y", 0)));
        Ok(())
    });
    server.ensemble("e", false, &[("m", &["x"], "y")]);
    for model in ["m", "e"] {
        let tasks: Vec<_> =
            (0..40).map(|x| server.start(step(model, x, 7, x % 4 == 0, x % 8 == 3))).collect();
        tasks.into_iter().for_each(|task| drop(ys_of(task).unwrap()));
        assert_eq!(order.lock().split_off(0), Vec::from_iter(0..40));
    }
}

#[test]
fn a_decoupled_model_gets_its_next_step_before_it_has_ended_the_last() {
    let (mut server, open) = (Server::new(), Mutex::new(Vec::new()));
    server.program("m", Policy { is_decoupled: true, ..stateful() }, Schedule::default(), move |requests| {
        open.lock().push(requests[0].clone());
        if requests[0].envelope().ends {
            open.lock().drain(..).for_each(|request| request.end(Ok(one("y", x_of(&request)))));
        }
        Ok(())
    });
    server.ensemble("e", true, &[("m", &["x"], "y")]);
    for model in ["m", "e"] {
        let tasks = [0, 1, 2].map(|x| server.start(step(model, x, 7, x == 0, x == 2)));
        assert_eq!(tasks.map(|task| ys_of(task).unwrap()), [[0], [1], [2]]);
    }
}

#[test]
fn generate_takes_other_keys_as_parameters() {
    let mut server = Server::new();
    server.function("m", |_, x| Ok(x));
    let model = server.gateway.find("m", "").unwrap();
    let request = generate::parse_request(
        br#"{"id": "a", "heat": 0.5, "parameters": {"x": [[1], [2]], "priority": 3}}"#,
        &model,
    )
    .unwrap();
    assert_eq!(
        (&*request.id, &request.inputs[0].shape[..], &request.raw[0][..]),
        ("a", &[2][..], &[1, 2][..])
    );
    assert_eq!(request.parameters.custom_json().unwrap(), r#"{"heat":0.5,"id":"a"}"#);
    assert_eq!(request.parameters.get("priority"), Some(&Parameter::Whole(3)));
    for (body, words) in
        [("[]", "must be an object"), (r#"{"x": 1.5}"#, "no UINT8"), (r#"{"stop": []}"#, "'stop' must be")]
    {
        assert_refused(generate::parse_request(body.as_bytes(), &model), words);
    }
}
