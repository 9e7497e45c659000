//! Errors, each with the gRPC status that it travels as and a sentence.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    Cancelled = 1,
    Unknown = 2,
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    NotFound = 5,
    AlreadyExists = 6,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
    Unauthenticated = 16,
}

const CODES: [(Code, &str); 13] = [
    (Code::Cancelled, "CANCELLED"),
    (Code::Unknown, "UNKNOWN"),
    (Code::InvalidArgument, "INVALID_ARGUMENT"),
    (Code::DeadlineExceeded, "DEADLINE_EXCEEDED"),
    (Code::NotFound, "NOT_FOUND"),
    (Code::AlreadyExists, "ALREADY_EXISTS"),
    (Code::PermissionDenied, "PERMISSION_DENIED"),
    (Code::ResourceExhausted, "RESOURCE_EXHAUSTED"),
    (Code::FailedPrecondition, "FAILED_PRECONDITION"),
    (Code::Unimplemented, "UNIMPLEMENTED"),
    (Code::Internal, "INTERNAL"),
    (Code::Unavailable, "UNAVAILABLE"),
    (Code::Unauthenticated, "UNAUTHENTICATED"),
];

impl Code {
    pub fn name(self) -> &'static str {
        CODES.iter().find(|(code, _)| *code == self).map_or("INTERNAL", |(_, name)| name)
    }

    pub fn from_name(name: &str) -> Self {
        CODES.iter().find(|(_, known)| *known == name).map_or(Code::Internal, |(code, _)| *code)
    }

    pub fn from_number(number: u32) -> Self {
        CODES.iter().map(|(code, _)| *code).find(|code| *code as u32 == number).unwrap_or(Code::Internal)
    }
}

/// What the status alone does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// A backend failed for now.
    Transient,
    /// A worker handed the request back unrun, since it would have waited behind a long run.
    Busy,
    /// It is over a limit, and so would be again.
    TooLarge,
    /// It is a program's own answer, and so is final whatever its code.
    Answered,
    /// A worker could not fetch a tensor that another had kept.
    Unfetched,
}

pub const KINDS: [Kind; 6] =
    [Kind::Plain, Kind::Transient, Kind::Busy, Kind::TooLarge, Kind::Answered, Kind::Unfetched];

#[derive(Clone, Debug)]
pub struct Error {
    pub code: Code,
    pub kind: Kind,
    pub text: String,
    /// What a workload raised. It does not leave the process.
    pub cause: Option<Arc<dyn Any + Send + Sync>>,
}

impl Error {
    pub fn new(code: Code, text: impl Into<String>) -> Self {
        Self { code, kind: Kind::Plain, text: text.into(), cause: None }
    }

    pub fn input(text: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, text)
    }

    pub fn model(text: impl Into<String>) -> Self {
        Self::new(Code::FailedPrecondition, text)
    }

    pub fn internal(text: impl Into<String>) -> Self {
        Self::new(Code::Internal, text)
    }

    pub fn unavailable(text: impl Into<String>) -> Self {
        Self::new(Code::Unavailable, text)
    }

    pub fn deadline(text: impl Into<String>) -> Self {
        Self::new(Code::DeadlineExceeded, text)
    }

    pub fn cancelled(text: impl Into<String>) -> Self {
        Self::new(Code::Cancelled, text)
    }

    pub fn limit(text: impl Into<String>) -> Self {
        Self::new(Code::ResourceExhausted, text)
    }

    pub fn too_large(text: impl Into<String>) -> Self {
        Self::limit(text).of_kind(Kind::TooLarge)
    }

    pub fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// As a program's own answer, unless the program asks to be tried again.
    pub fn answered(self) -> Self {
        if self.kind == Kind::Transient { self } else { self.of_kind(Kind::Answered) }
    }

    /// A bug fails the request that met it, and no other.
    pub fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no reason is known");
        let error = Self::internal(format!("dinfer met a fault of its own: {text}."));
        crate::log::warn(error.text.clone());
        error
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl std::error::Error for Error {}
