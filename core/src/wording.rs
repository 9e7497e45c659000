//! The parts of error sentences. They read as those that dinfer's Python writes.

use std::fmt::{Display, Write};
use std::time::Duration;

/// A longer text would overflow gRPC's trailers, and the status would be lost with it.
const MAX_TEXT_BYTES: usize = 1500;
const MOST_LISTED: usize = 12;

/// A user's text in quotes, cut short and with odd characters as escapes.
pub fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for character in text.chars().take(200) {
        let _ = match character {
            '\n' => write!(out, "\\n"),
            '\r' => write!(out, "\\r"),
            '\t' => write!(out, "\\t"),
            _ if character == quote || character == '\\' => write!(out, "\\{character}"),
            _ if character.is_control() => write!(out, "\\x{:02x}", character as u32),
            '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' => write!(out, "\\u{:04x}", character as u32),
            _ => write!(out, "{character}"),
        };
    }
    out.push(quote);
    out
}

pub fn listing<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(MOST_LISTED).map(|name| quoted(name.as_ref())).collect();
    match names.count() {
        _ if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

pub fn format_shape<T: Display>(shape: &[T]) -> String {
    format!("[{}]", shape.iter().map(T::to_string).collect::<Vec<_>>().join(", "))
}

/// As Python's `g` format has it.
pub fn seconds(duration: Duration) -> String {
    let value = duration.as_micros() as f64 / 1e6;
    if value > 0.0 && value < 1e-4 { format!("{value:e}").replace("e-", "e-0") } else { value.to_string() }
}

/// As one line that fits a trailer.
pub fn brief(text: &str) -> String {
    let mut line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    if line.len() > MAX_TEXT_BYTES {
        line.truncate((0..=MAX_TEXT_BYTES).rfind(|end| line.is_char_boundary(*end)).unwrap_or(0));
        line.push_str("...");
    }
    line
}
