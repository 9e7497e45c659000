use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use dinfer_core::server::grpc::FrameFilter;
use fastrand::Rng;
use tokio::io::{AsyncRead, ReadBuf};

use crate::support::{PATIENCE, random_bytes};

pub const DATA: u8 = 0;
const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;

/// Gives its bytes in pieces of any size, and is often not ready.
struct Trickle<'a>(&'a [u8], Rng);

impl AsyncRead for Trickle<'_> {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self(rest, random) = self.get_mut();
        let count = random.choice([0, 1, 2, 5, 9, 13, 100]).unwrap();
        if count == 0 {
            return Poll::Pending;
        }
        out.put_slice(rest.split_off(..count.min(rest.len()).min(out.remaining())).unwrap());
        Poll::Ready(Ok(()))
    }
}

/// It is read into buffers of any size, which are not empty.
pub fn filtered(bytes: &[u8], random: &mut Rng) -> Vec<u8> {
    let (mut filter, mut seen) = (FrameFilter::new(Trickle(bytes, random.fork()), PATIENCE), Vec::new());
    loop {
        let mut buffer = vec![0; 1 + random.choice([1, 4, 9, 10, 200]).unwrap()];
        let mut out = ReadBuf::new(&mut buffer);
        out.put_slice(&[RST_STREAM]);
        let poll = Pin::new(&mut filter).poll_read(&mut Context::from_waker(Waker::noop()), &mut out);
        match (poll, &out.filled()[1..]) {
            (Poll::Pending, more) => assert!(more.is_empty()),
            (Poll::Ready(_), []) => return seen,
            (Poll::Ready(_), more) => seen.extend(more),
        }
    }
}

/// A client's bytes, and where the type of each frame that is to be hidden is among them.
pub fn random_connection(random: &mut Rng) -> (Vec<u8>, Vec<usize>) {
    let (mut bytes, mut idle, mut highest) = (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), Vec::new(), 0);
    for _ in 0..random.usize(..12) {
        let (kind, stream) =
            (random.choice([DATA, HEADERS, RST_STREAM, RST_STREAM, 8]).unwrap(), random.u32(..12));
        let (length, flags) = (random.choice([0, 4, 9, 300]).unwrap(), random.u8(..2));
        match kind {
            HEADERS => highest = stream.max(highest),
            RST_STREAM if stream > highest => idle.push(bytes.len() + 3),
            DATA if (length, flags) == (0, 0) => idle.push(bytes.len() + 3),
            _ => {}
        }
        let reserved_bit = u32::from(random.bool()) << 31;
        bytes.extend(&(length as u32).to_be_bytes()[1..]);
        bytes.extend([kind, flags]);
        bytes.extend((stream | reserved_bit).to_be_bytes());
        bytes.extend(if random.bool() { vec![RST_STREAM; length] } else { random_bytes(random, length) });
    }
    (bytes, idle)
}

#[test]
fn only_idle_resets_and_empty_data_change_however_the_bytes_come() {
    for seed in 0..1000 {
        let random = &mut Rng::with_seed(seed);
        let (bytes, idle) = random_connection(random);
        let seen = filtered(&bytes, random);
        assert_eq!(seen.len(), bytes.len(), "seed {seed}");
        let changed: Vec<_> = (0..bytes.len()).filter(|place| seen[*place] != bytes[*place]).collect();
        assert_eq!(changed, idle, "seed {seed}");
        assert!(changed.iter().all(|place| seen[*place] > 0x10), "it must be of no known type");
    }
}
