//! gzip and deflate, as gRPC and HTTP both name them.

use std::io::{Read, Write};

use bytes::Bytes;
use flate2::Compression;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use flate2::write::{GzEncoder, ZlibEncoder};

use super::budget::Charge;
use crate::error::Error;

const STEP_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub enum Coding {
    Gzip,
    Deflate,
}

pub enum Unpacking {
    Damaged,
    /// It had come to this many bytes when it was given up.
    TooLarge(usize),
    Refused(Error),
}

impl Coding {
    pub fn from_name(name: &[u8]) -> Option<Self> {
        match name {
            b"gzip" => Some(Self::Gzip),
            b"deflate" => Some(Self::Deflate),
            _ => None,
        }
    }

    /// A small message may swell to the limit, so that counts in its budget as it grows.
    pub fn unpack(
        self,
        packed: &[u8],
        limit: usize,
        mut charge: Option<&mut Charge>,
    ) -> Result<Bytes, Unpacking> {
        let mut reader: Box<dyn Read> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(packed)),
            Self::Deflate => Box::new(ZlibDecoder::new(packed)),
        };
        let mut plain = Vec::new();
        loop {
            let step = STEP_BYTES.min(limit + 1 - plain.len());
            let read =
                reader.by_ref().take(step as u64).read_to_end(&mut plain).map_err(|_| Unpacking::Damaged)?;
            charge.iter_mut().try_for_each(|charge| charge.grow(read)).map_err(Unpacking::Refused)?;
            if plain.len() > limit {
                return Err(Unpacking::TooLarge(plain.len()));
            }
            if read < step {
                return Ok(plain.into());
            }
        }
    }

    pub fn pack(self, parts: &[Bytes]) -> std::io::Result<Vec<u8>> {
        let write = |writer: &mut dyn Write| parts.iter().try_for_each(|part| writer.write_all(part));
        match self {
            Self::Gzip => {
                let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
                write(&mut encoder).and_then(|()| encoder.finish())
            }
            Self::Deflate => {
                let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
                write(&mut encoder).and_then(|()| encoder.finish())
            }
        }
    }
}
