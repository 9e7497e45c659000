//! Whether a request is traced. That is decided as it arrives, so that the others record no spans.

/// The share of requests that are traced, by what their header `traceparent` says.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    pub without_parent: f64,
    pub parent_sampled: f64,
    pub parent_not_sampled: f64,
}

impl Sampling {
    /// As OpenTelemetry's samplers do, it picks by the low 64 bits of the trace's id.
    pub fn picks(&self, traceparent: &str) -> bool {
        let (share, id) = match parent(traceparent) {
            Some((id, true)) => (self.parent_sampled, id as u64),
            Some((id, false)) => (self.parent_not_sampled, id as u64),
            None => (self.without_parent, fastrand::u64(..)),
        };
        u128::from(id) < (share * 2f64.powi(64)).round() as u128
    }
}

/// The trace's id and whether it is sampled, if the header is valid by W3C's Trace Context.
fn parent(header: &str) -> Option<(u128, bool)> {
    let mut fields = header.trim().split('-');
    let mut hex = |digits| {
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        let field = fields.next().filter(|field| field.len() == digits && field.bytes().all(is_digit))?;
        u128::from_str_radix(field, 16).ok()
    };
    let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    let is_valid = version != 0xff && trace != 0 && span != 0 && (version > 0 || fields.next().is_none());
    is_valid.then_some((trace, flags & 1 == 1))
}
