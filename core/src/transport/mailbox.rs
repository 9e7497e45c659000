//! A short cut for frames between processes that share memory: a datagram socket in the receiver's folder.
//!
//! The thread that is to act on a frame can wait for it directly. Only the folder's owner can reach the socket,
//! and it never loses a datagram: one that does not fit goes by the link's stream.

use std::os::unix::net::UnixDatagram;

use bytes::Bytes;
use parking_lot::Mutex;

use super::shared_memory::Root;

const MAX_DATAGRAM_BYTES: usize = 128 << 10;
const FILE_NAME: &str = "mailbox";

pub struct Mailbox {
    pub socket: UnixDatagram,
    buffer: Mutex<Vec<u8>>,
}

impl Mailbox {
    pub fn open(root: &Root, owner: &str) -> Option<Self> {
        let socket = UnixDatagram::bind(root.folder_of(owner)?.join(FILE_NAME)).ok()?;
        socket.set_nonblocking(true).ok()?;
        Some(Self { socket, buffer: Mutex::new(vec![0; MAX_DATAGRAM_BYTES]) })
    }

    /// When it returns, every datagram that had come has been delivered, by this thread or another.
    pub fn drain(&self, mut deliver: impl FnMut(Bytes)) {
        let mut buffer = self.buffer.lock();
        while let Ok(length) = self.socket.recv(&mut buffer) {
            deliver(Bytes::copy_from_slice(&buffer[..length]));
        }
    }
}

/// The way into one peer's mailbox.
pub struct MailSlot(UnixDatagram);

impl MailSlot {
    pub fn open(root: &Root, owner: &str) -> Option<Self> {
        let socket = UnixDatagram::unbound().ok()?;
        socket.set_nonblocking(true).ok()?;
        socket.connect(root.folder_of(owner)?.join(FILE_NAME)).ok()?;
        Some(Self(socket))
    }

    /// False if the mailbox is full or gone, or the frame is too large for it.
    pub fn post(&self, frame: &[u8]) -> bool {
        frame.len() <= MAX_DATAGRAM_BYTES && self.0.send(frame).is_ok()
    }
}
