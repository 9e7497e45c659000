use std::pin::pin;

use bytes::Bytes;
use dinfer_core::server::budget::{Charge, Gathered, Limits, Totals};
use fastrand::Rng;
use futures_util::FutureExt;

use crate::support::{assert_refused, block_on, measuring_memory, random_bytes};

const MIB: usize = 1 << 20;
const LIMITS: Limits = Limits { requests: [100, 250], answers: [4 * MIB, 8 * MIB] };

#[test]
fn a_request_is_refused_exactly_when_it_is_over_a_limit() {
    let (random, totals) = (&mut Rng::with_seed(0), Totals::new(LIMITS));
    let (budgets, mut held) = ([(); 4].map(|()| totals.open()), Vec::<(usize, usize, Charge)>::new());
    for _ in 0..5000 {
        let (owner, bytes) = (random.usize(..4), random.usize(..60));
        let own: usize = held.iter().filter(|entry| entry.0 == owner).map(|entry| entry.1).sum();
        let all: usize = held.iter().map(|entry| entry.1).sum();
        let mut charge = budgets[owner].for_request();
        let fits = charge.grow(bytes).is_ok();
        assert_eq!(fits, own + bytes <= 100 && all + bytes <= 250);
        held.extend(fits.then_some((owner, bytes, charge)));
        if !held.is_empty() && random.bool() {
            held.swap_remove(random.usize(..held.len()));
        }
    }
}

#[test]
fn a_connection_that_takes_no_answers_waits_and_others_do_not() {
    let totals = Totals::new(LIMITS);
    let (slow, other) = (totals.open(), totals.open());
    let unsent = slow.for_answer(9 * MIB).unwrap().attach(Bytes::from_static(b"answer"));
    let model = "m".into();
    let mut room = pin!(slow.room_for(&model, || 0));
    assert!(room.as_mut().now_or_never().is_none());
    assert!(other.room_for(&model, || 100 * MIB).now_or_never().is_some());
    let last_byte = unsent.slice(5..);
    drop(unsent);
    assert!(room.as_mut().now_or_never().is_none());
    std::thread::spawn(|| drop(last_byte));
    block_on(room);
}

#[test]
fn expected_answers_hold_up_only_large_ones_of_their_own_model() {
    let budget = Totals::new(LIMITS).open();
    let room = |model: &str, bytes| budget.room_for(&model.into(), || bytes).now_or_never();
    let rooms: Vec<_> = (0..9).map_while(|_| room("m", MIB)).collect();
    assert_eq!(rooms.len(), 4);
    assert!(room("m", 1000).is_some() && room("other", MIB).is_some());
    drop(rooms);
    assert!(room("m", 4 * MIB).is_some());
}

#[test]
fn past_twice_the_total_only_small_answers_are_kept() {
    let totals = Totals::new(LIMITS);
    let unread = totals.open().for_answer(17 * MIB).unwrap();
    assert_refused(totals.open().for_answer(MIB), "have not read");
    totals.open().for_answer(1000).unwrap();
    drop(unread);
    totals.open().for_answer(MIB).unwrap();
}

#[test]
fn one_connection_cannot_have_the_answers_of_others_refused() {
    for size in [0, 100, MIB] {
        let totals = Totals::new(LIMITS);
        let slow = totals.open();
        let unread: Vec<_> = (0..100_000).map_while(|_| slow.for_answer(size).ok()).collect();
        assert!(unread.len() * size.max(1000) <= 9 * MIB);
        assert_refused(slow.for_answer(size), "This connection's");
        totals.open().for_answer(MIB).unwrap();
    }
}

#[test]
fn pieces_are_gathered_whatever_length_was_stated() {
    let random = &mut Rng::with_seed(0);
    for _ in 0..500 {
        let length = random.usize(..600);
        let (whole, mut gathered) = (Bytes::from(random_bytes(random, length)), Gathered::default());
        let (expected, mut rest) = (random.choice([0, length, length / 2, 1 << 30]).unwrap(), whole.clone());
        while !rest.is_empty() {
            gathered.push(rest.split_to(random.usize(..=rest.len())), expected);
        }
        assert_eq!((gathered.len(), gathered.finish()), (length, whole));
    }
}

#[test]
fn a_message_that_has_hardly_begun_holds_hardly_anything() {
    let (buffer, mut gathered) = (Bytes::from(vec![0; 1000]), Gathered::default());
    let (_, largest) = measuring_memory(|| {
        for _ in 0..2 {
            gathered.push(buffer.slice(..1), 1 << 30);
            assert!(buffer.is_unique());
        }
    });
    assert!(largest < 1000);
}
