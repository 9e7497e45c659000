//! Warnings, which go to whatever log the process has.

use std::sync::OnceLock;

static SINK: OnceLock<fn(String)> = OnceLock::new();

/// The sink must not wait.
pub fn set_sink(sink: fn(String)) {
    let _ = SINK.set(sink);
}

pub fn warn(text: String) {
    if let Some(sink) = SINK.get() {
        sink(text);
    }
}
