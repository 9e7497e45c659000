//! Links between processes, over which tensors cross as handles.

mod client;
pub mod encoding;
pub mod handles;
mod kept;
pub mod link;
pub mod mailbox;
pub mod mesh;
pub mod shared_memory;
