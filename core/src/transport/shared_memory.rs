//! Shared memory between processes that see the same /dev/shm.
//!
//! Each process owns a folder there, locked while it lives, with one file for each pooled segment. A segment's
//! first word is the number of its lease, and its second counts the readers, since one may pass the lease on.
//! The last of them clears the first word when it is done, so no message is needed.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use memmap2::MmapRaw;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::{FallocateFlags, FlockOperation, Mode, OFlags, fallocate, flock};

use crate::proto::link::Segment as Handle;
use crate::tensor::Name;

const ROOT_VARIABLE: &str = "DINFER_SHARED_MEMORY";
const PREFIX: &str = "dinfer-";
const MAX_SEGMENTS: usize = 256;
/// It keeps the data aligned for any engine.
const HEADER_BYTES: usize = 64;
const LARGE_STEP: usize = 4 << 20;
const FREE: u64 = 0;
const RETIRED: u64 = u64::MAX;

/// Where the folders are. With none, nothing is shared.
#[derive(Clone)]
pub struct Root(pub Option<PathBuf>);

impl Root {
    pub fn from_environment() -> Self {
        let root = std::env::var_os(ROOT_VARIABLE).unwrap_or("/dev/shm".into());
        Self((!root.is_empty()).then(|| root.into()))
    }

    pub fn folder_of(&self, owner: &str) -> Option<PathBuf> {
        let is_id = !owner.is_empty() && owner.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        Some(self.0.as_ref().filter(|_| is_id)?.join(format!("{PREFIX}{owner}")))
    }

    /// Host names prove nothing: two pods on one node each have their own /dev/shm.
    pub fn is_shared_with(&self, owner: &str) -> bool {
        let found = self.folder_of(owner).and_then(|folder| folder.metadata().ok());
        found.is_some_and(|found| found.uid() == rustix::process::geteuid().as_raw())
    }

    /// Removes the folders of processes that were killed.
    pub fn remove_abandoned(&self) {
        for entry in self.0.iter().flat_map(fs::read_dir).flatten().flatten() {
            let name = entry.file_name();
            let owner = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
            if let Some(folder) = owner.and_then(|owner| self.folder_of(owner))
                && let Ok(_lock) = lock(&folder)
            {
                let _ = fs::remove_dir_all(folder);
            }
        }
    }
}

fn lock(folder: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let descriptor = rustix::fs::open(folder, flags, Mode::empty())?;
    flock(&descriptor, FlockOperation::NonBlockingLockExclusive)?;
    Ok(descriptor.into())
}

/// It is longer than its header, and its file never shrinks.
struct Mapping(MmapRaw);

impl Mapping {
    fn new(file: &File) -> io::Result<Arc<Self>> {
        let map = MmapRaw::map_raw(file)?;
        if map.len() < HEADER_BYTES {
            Err(io::ErrorKind::InvalidData.into())
        } else {
            Ok(Arc::new(Self(map)))
        }
    }

    fn lease(&self) -> &AtomicU64 {
        // SAFETY: A mapping begins on a page and has a header, and both processes touch this word atomically.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().cast()) }
    }

    fn readers(&self) -> &AtomicU64 {
        // SAFETY: As for the word before it.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().cast::<u64>().add(1)) }
    }

    fn data_address(&self) -> usize {
        self.0.as_ptr().addr() + HEADER_BYTES
    }

    fn is(&self, lease: u64) -> bool {
        self.lease().load(Ordering::Acquire) == lease
    }

    fn capacity(&self) -> usize {
        self.0.len() - HEADER_BYTES
    }
}

struct Segment {
    number: u64,
    mapping: Arc<Mapping>,
    reader: Name,
    leased_at: Instant,
}

#[derive(Default)]
struct Segments {
    folder: Option<(PathBuf, File)>,
    all: Vec<Segment>,
    /// For segments and for leases alike.
    latest_number: u64,
}

/// The segments that this process writes. Reusing them avoids a page fault for every 4 KiB that is sent.
pub struct Pool {
    owner: Name,
    segments: Mutex<Segments>,
}

impl Pool {
    pub fn new(root: &Root, owner: Name) -> Self {
        root.remove_abandoned();
        let folder = root.folder_of(&owner).and_then(|folder| {
            let draft = folder.with_file_name(format!(".{PREFIX}{owner}")); // locked before a sweep can see it
            DirBuilder::new().mode(0o700).create(&draft).ok()?;
            let lock = lock(&draft).ok()?;
            fs::rename(draft, &folder).ok().map(|()| (folder, lock))
        });
        Self { owner, segments: Mutex::new(Segments { folder, ..Segments::default() }) }
    }

    /// Copies the data into a segment, unless there is no room.
    pub fn write(&self, data: &[u8], reader: &Name) -> Option<Handle> {
        let needed = HEADER_BYTES + data.len();
        let size = if needed <= LARGE_STEP {
            needed.next_power_of_two()
        } else {
            needed.next_multiple_of(LARGE_STEP)
        };
        let mut segments = self.segments.lock();
        segments.latest_number += 1;
        let lease = segments.latest_number;
        let free = segments.all.iter().position(|each| each.mapping.0.len() == size && each.mapping.is(FREE));
        let place = free.or_else(|| segments.create(size))?;
        let segment = &mut segments.all[place];
        segment.mapping.readers().store(1, Ordering::Relaxed);
        segment.mapping.lease().store(lease, Ordering::Release);
        (segment.reader, segment.leased_at) = (reader.clone(), Instant::now());
        let (number, mapping) = (segment.number, segment.mapping.clone());
        drop(segments);
        // SAFETY: The data fit after the header. The segment was free, and no reader has its new lease yet.
        unsafe { data.as_ptr().copy_to_nonoverlapping(mapping.0.as_mut_ptr().add(HEADER_BYTES), data.len()) };
        Some(Handle { owner: self.owner.to_string(), number, lease, length: data.len() as u64, offset: 0 })
    }

    pub fn leased(&self) -> usize {
        self.segments
            .lock()
            .all
            .iter()
            .filter(|segment| !segment.mapping.is(FREE) && !segment.mapping.is(RETIRED))
            .count()
    }

    /// Drops the segments that are idle, or leased for too long or to a reader that is gone.
    ///
    /// One that was not released is never reused, so a reader that is merely slow keeps its data.
    pub fn retire(&self, idle: Duration, leased: Duration, lost_reader: Option<&str>) {
        let Segments { folder, all, .. } = &mut *self.segments.lock();
        all.retain(|segment| {
            let (is_free, age) = (segment.mapping.is(FREE), segment.leased_at.elapsed());
            let stays = if is_free {
                age < idle
            } else {
                age < leased && Some(&*segment.reader) != lost_reader && !segment.mapping.is(RETIRED)
            };
            if let Some((folder, _)) = folder.as_ref().filter(|_| !stays) {
                segment.mapping.lease().store(RETIRED, Ordering::Release);
                let _ = fs::remove_file(folder.join(segment.number.to_string()));
            }
            stays
        });
    }

    pub fn close(&self) {
        if let Some((folder, _lock)) = std::mem::take(&mut *self.segments.lock()).folder {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

impl Segments {
    fn create(&mut self, size: usize) -> Option<usize> {
        let (folder, _) = self.folder.as_ref().filter(|_| self.all.len() < MAX_SEGMENTS)?;
        let (number, path) = (self.latest_number, folder.join(self.latest_number.to_string()));
        let mapping = File::create_new(&path).and_then(|file| {
            // A full tmpfs then fails here, and not as a SIGBUS in the middle of a write.
            fallocate(&file, FallocateFlags::empty(), 0, size as u64)?;
            Mapping::new(&file)
        });
        let mapping = mapping.inspect_err(|_| drop(fs::remove_file(&path))).ok()?;
        self.all.push(Segment { number, mapping, reader: Name::default(), leased_at: Instant::now() });
        Some(self.all.len() - 1)
    }
}

/// The lease ends when the last view of these bytes is gone.
struct Leased {
    mapping: Arc<Mapping>,
    lease: u64,
    length: usize,
}

impl AsRef<[u8]> for Leased {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: The length was checked against the mapping, and its owner writes to it only while it is free.
        unsafe { std::slice::from_raw_parts(self.mapping.0.as_ptr().add(HEADER_BYTES), self.length) }
    }
}

impl Drop for Leased {
    fn drop(&mut self) {
        if self.mapping.is(self.lease) && self.mapping.readers().fetch_sub(1, Ordering::AcqRel) == 1 {
            let _ =
                self.mapping.lease().compare_exchange(self.lease, FREE, Ordering::AcqRel, Ordering::Relaxed);
        }
    }
}

#[derive(Debug)]
pub enum Unreadable {
    Stale(String),
    Invalid(String),
}

/// A segment's owner and its number.
type Key = (String, u64);

#[derive(Default)]
struct Mapped {
    by_key: FxHashMap<Key, Arc<Mapping>>,
    by_address: BTreeMap<usize, Key>,
    /// For each segment and peer, the latest lease that was passed on to that peer.
    passed: FxHashMap<(usize, Name), u64>,
}

/// Other processes' segments, each mapped once.
pub struct Reader {
    root: Root,
    mapped: Mutex<Mapped>,
}

impl Reader {
    pub fn new(root: Root) -> Self {
        Self { root, mapped: Mutex::default() }
    }

    /// The bytes, in place.
    pub fn read(&self, Handle { owner, number, lease, length, offset }: Handle) -> Result<Bytes, Unreadable> {
        let mapping = self.map((owner, number))?;
        if matches!(lease, FREE | RETIRED) || !mapping.is(lease) {
            return Err(Unreadable::Stale("its lease has ended".into()));
        }
        let (mut leased, end) = (Leased { mapping, lease, length: 0 }, offset.saturating_add(length));
        if end > leased.mapping.capacity() as u64 {
            return Err(Unreadable::Invalid(format!("it claims {end} bytes, more than its segment has")));
        }
        leased.length = end as usize;
        Ok(Bytes::from_owner(leased).slice(offset as usize..))
    }

    /// A handle for one more reader, if these bytes were read in place. They hold the lease meanwhile.
    pub fn pass_on(&self, data: &Bytes, reader: &Name) -> Option<Handle> {
        let (Mapped { by_key, by_address, passed }, address) =
            (&mut *self.mapped.lock(), data.as_ptr().addr());
        let (start, key) = by_address.range(..=address).next_back()?;
        let (mapping, offset) = (&by_key[key], address - start);
        let lease = mapping.lease().load(Ordering::Acquire);
        (offset + data.len() <= mapping.capacity() && !matches!(lease, FREE | RETIRED)).then(|| {
            mapping.readers().fetch_add(1, Ordering::AcqRel);
            passed.insert((*start, reader.clone()), lease);
            Handle {
                owner: key.0.clone(),
                number: key.1,
                lease,
                length: data.len() as u64,
                offset: offset as u64,
            }
        })
    }

    /// A segment that was passed on may have an owner that is no peer, and whose end only its folder shows.
    pub fn unmap_retired(&self, lost_peer: Option<&str>) {
        let Mapped { by_key, by_address, passed } = &mut *self.mapped.lock();
        for ((start, _), lease) in passed.extract_if(|(_, reader), _| Some(&**reader) == lost_peer) {
            // It may never count itself out.
            let _ = by_key[&by_address[&start]].lease().compare_exchange(
                lease,
                RETIRED,
                Ordering::AcqRel,
                Ordering::Relaxed,
            );
        }
        let mut lives = FxHashMap::default();
        by_key.retain(|(owner, _), mapping| {
            let is_live = *lives.entry(owner.clone()).or_insert_with(|| self.root.is_shared_with(owner));
            is_live && Some(&**owner) != lost_peer && !mapping.is(RETIRED)
        });
        by_address.retain(|_, key| by_key.contains_key(key));
        passed.retain(|(start, _), _| by_address.contains_key(start));
    }

    fn map(&self, key: Key) -> Result<Arc<Mapping>, Unreadable> {
        if let Some(mapping) = self.mapped.lock().by_key.get(&key) {
            return Ok(mapping.clone());
        }
        let folder =
            self.root.folder_of(&key.0).ok_or_else(|| Unreadable::Stale("its owner is unknown".into()))?;
        let file = File::options().read(true).write(true).open(folder.join(key.1.to_string()));
        let mapping = file.and_then(|file| Mapping::new(&file));
        let mapping =
            mapping.map_err(|error| Unreadable::Stale(format!("its segment cannot be opened: {error}")))?;
        let Mapped { by_key, by_address, .. } = &mut *self.mapped.lock();
        let mapping = by_key.entry(key.clone()).or_insert(mapping).clone();
        by_address.insert(mapping.data_address(), key);
        Ok(mapping)
    }
}
