//! Reads JSON value by value, with a sentence for each that is not of the kind expected.

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};

use crate::error::{Error, Result};
use crate::gateway::request::MAX_TENSORS;

pub struct Reader<'a>(pub Jiter<'a>);

impl From<JiterError> for Error {
    fn from(error: JiterError) -> Self {
        match error.error_type {
            JiterErrorType::JsonError(JsonErrorType::RecursionLimitExceeded) => {
                Error::input("The JSON is nested too deeply.")
            }
            kind => Error::input(format!("The body is not valid JSON: {kind} at byte {}.", error.index)),
        }
    }
}

impl<'a> Reader<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self(Jiter::new(text).with_allow_inf_nan())
    }

    /// It may begin with a byte order mark.
    pub fn of_body(text: &'a [u8]) -> Self {
        Self::new(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text))
    }

    /// Takes a null, which stands for a field that is left out.
    pub fn is_null(&mut self) -> Result<bool> {
        let is_null = self.0.peek()? == Peek::Null;
        if is_null {
            self.0.known_null()?;
        }
        Ok(is_null)
    }

    pub fn string(&mut self, what: &str) -> Result<String> {
        self.expect(Peek::String, what, "a string")?;
        Ok(self.0.known_str()?.into())
    }

    /// `visit` must read or skip the value of each key.
    pub fn object(&mut self, what: &str, mut visit: impl FnMut(&mut Self, &str) -> Result<()>) -> Result<()> {
        self.expect(Peek::Object, what, "an object")?;
        let mut key = self.0.known_object()?.map(String::from);
        for count in 1.. {
            let Some(name) = key else { break };
            check_count(count, what)?;
            visit(self, &name)?;
            key = self.0.next_key()?.map(String::from);
        }
        Ok(())
    }

    pub fn list(&mut self, what: &str, mut visit: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.expect(Peek::Array, what, "a list")?;
        let (mut next, mut count) = (self.0.known_array()?, 0);
        while next.is_some() {
            count += 1;
            check_count(count, what)?;
            visit(self)?;
            next = self.0.array_step()?;
        }
        Ok(())
    }

    /// Gives the text of the value.
    pub fn skip(&mut self) -> Result<&'a [u8]> {
        let (peek, start) = (self.0.peek()?, self.0.current_index());
        self.0.known_skip(peek)?;
        Ok(self.0.slice_to_current(start))
    }

    fn expect(&mut self, expected: Peek, what: &str, kind: &str) -> Result<()> {
        if self.0.peek()? == expected {
            return Ok(());
        }
        self.skip()?;
        Err(Error::input(format!("{what} must be {kind}.")))
    }
}

/// Of a number's text. None if it has a fraction or an exponent, or over 38 digits.
pub fn whole_number(text: &[u8]) -> Option<i128> {
    std::str::from_utf8(text).ok()?.parse().ok()
}

fn check_count(count: usize, what: &str) -> Result<()> {
    if count > MAX_TENSORS {
        Err(Error::input(format!("{what} may have at most {MAX_TENSORS} entries.")))
    } else {
        Ok(())
    }
}
