//! System shared memory that clients on this machine register, to pass tensors through.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::RwLock;
use rustix::fs::{Mode, OFlags};

use super::request::{Parameter, Parameters, REGION};
use crate::error::{Code, Error, Result};
use crate::tasks::in_proportion;
use crate::wording::quoted;

/// Each holds a file open.
const MAX_REGIONS: usize = 512;
/// A file's name, and its slash.
const LONGEST_KEY: usize = 256;
/// Where shm_open looks.
const FOLDER: &str = "/dev/shm";

#[derive(Clone, Debug)]
pub struct Region {
    pub name: String,
    pub key: String,
    pub offset: u64,
    pub byte_size: u64,
}

/// A tensor's place in a region. It is copied, since a mapping crashes if its client shrinks it.
pub struct Window {
    pub region: String,
    file: Arc<File>,
    offset: u64,
    pub size: usize,
}

impl Window {
    pub fn read(&self) -> Result<Bytes> {
        self.check_whole()?;
        let mut data = vec![0; self.size];
        in_proportion(self.size, || self.file.read_exact_at(&mut data, self.offset))
            .map_err(|e| self.unusable(e))?;
        Ok(data.into())
    }

    pub fn write(&self, name: &str, data: &[u8]) -> Result<()> {
        if data.len() > self.size {
            let (name, length, size) = (quoted(name), data.len(), self.size);
            return Err(Error::input(format!(
                "The output {name} takes {length} bytes, but its shared memory has {size}."
            )));
        }
        self.check_whole()?;
        in_proportion(data.len(), || self.file.write_all_at(data, self.offset))
            .map_err(|error| self.unusable(error))
    }

    fn check_whole(&self) -> Result<()> {
        let length = self.file.metadata().map_err(|error| self.unusable(error))?.len();
        if length < self.offset + self.size as u64 {
            Err(self.unusable(io::ErrorKind::UnexpectedEof.into()))
        } else {
            Ok(())
        }
    }

    fn unusable(&self, error: io::Error) -> Error {
        let region = quoted(&self.region);
        match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                Error::input(format!("The shared memory of the region {region} has shrunk."))
            }
            io::ErrorKind::StorageFull => Error::limit("The shared memory of this machine is full."),
            _ => Error::internal(format!("Cannot use the region {region}: {}.", reason(&error))),
        }
    }
}

pub struct Regions {
    is_allowed: bool,
    regions: RwLock<Vec<(Region, Arc<File>)>>,
}

impl Regions {
    pub fn new(is_allowed: bool) -> Self {
        Self { is_allowed, regions: RwLock::default() }
    }

    pub fn register(&self, region: Region) -> Result<()> {
        self.check_allowed()?;
        let (mut regions, name, key) = (self.regions.write(), &region.name, quoted(&region.key));
        if name.is_empty()
            || name.chars().count() > 256
            || regions.iter().any(|(other, _)| other.name == *name)
        {
            return Err(Error::input(format!(
                "A region needs a short name that no other has, not {}.",
                quoted(name)
            )));
        }
        if regions.len() >= MAX_REGIONS {
            return Err(Error::limit(format!(
                "This server has its limit of {MAX_REGIONS} regions; unregister some."
            )));
        }
        let file_name = region.key.trim_start_matches('/');
        if file_name.contains(['/', '\0']) || region.key.len() > LONGEST_KEY {
            return Err(Error::input(format!(
                "A key is a name such as /inputs, with no further slash; got {key}."
            )));
        }
        let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let unopened = |error: io::Error| {
            Error::input(format!("Cannot open the shared memory {key}: {}.", reason(&error)))
        };
        let opened = rustix::fs::open(Path::new(FOLDER).join(file_name), flags, Mode::empty());
        let file = File::from(opened.map_err(|error| unopened(error.into()))?);
        let (found, needed) =
            (file.metadata().map_err(unopened)?, u128::from(region.offset) + u128::from(region.byte_size));
        if !found.is_file() || needed > found.len().into() {
            return Err(Error::input(format!(
                "The region needs {needed} bytes of {key}, which has {}.",
                found.len()
            )));
        }
        regions.push((region, Arc::new(file)));
        Ok(())
    }

    /// With no name, all. Load tools do that at their start, whether they use any or not.
    pub fn unregister(&self, name: &str) {
        self.regions.write().retain(|(region, _)| !name.is_empty() && region.name != name);
    }

    pub fn status(&self, name: &str) -> Result<Vec<Region>> {
        self.check_allowed()?;
        if name.is_empty() {
            return Ok(self.regions.read().iter().map(|(region, _)| region.clone()).collect());
        }
        Ok(vec![self.find(name)?.0])
    }

    /// None unless the tensor's parameters name a region.
    pub fn window(&self, tensor: &str, parameters: &Parameters) -> Result<Option<Window>> {
        let Some(named) = parameters.get(REGION) else { return Ok(None) };
        self.check_allowed()?;
        let (region, file) = self.find(if let Parameter::Text(name) = named { name } else { "" })?;
        let offset = parameters.whole_number("shared_memory_offset")?;
        let size = parameters.whole_number("shared_memory_byte_size")?;
        let needed = u128::from(offset) + u128::from(size);
        if needed > region.byte_size.into() {
            let (tensor, name, has) = (quoted(tensor), quoted(&region.name), region.byte_size);
            return Err(Error::input(format!(
                "{tensor} needs {needed} bytes of the region {name}, which has {has}."
            )));
        }
        Ok(Some(Window { region: region.name, file, offset: region.offset + offset, size: size as usize }))
    }

    fn find(&self, name: &str) -> Result<(Region, Arc<File>)> {
        let unknown = || {
            Error::new(Code::NotFound, format!("No shared memory region is registered as {}.", quoted(name)))
        };
        self.regions.read().iter().find(|(region, _)| region.name == name).cloned().ok_or_else(unknown)
    }

    fn check_allowed(&self) -> Result<()> {
        let text = "Clients' shared memory is off; start the server with --allow-client-shm.";
        if self.is_allowed { Ok(()) } else { Err(Error::new(Code::PermissionDenied, text)) }
    }
}

fn reason(error: &io::Error) -> String {
    error.to_string().split(" (os error").next().unwrap_or_default().into()
}
