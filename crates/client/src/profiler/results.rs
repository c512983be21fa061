//! CUPTI's result codes.

use std::ffi::CStr;
use std::fmt::Display;

use crate::errors::warn_once;

/// The results other than success that the stand-in gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Error {
    /// An argument is null or out of range.
    InvalidParameter = 1,
    /// The context is none of this process.
    InvalidContext = 3,
    /// A buffer has no further record.
    MaxLimitReached = 12,
    /// There is no id to pop.
    QueueEmpty = 18,
    /// The stream is none of this process.
    InvalidStream = 20,
    /// The record is of no kind that the stand-in writes.
    InvalidKind = 21,
    /// The feature is not built.
    NotSupported = 27,
    /// There is a subscriber already.
    MultipleSubscribers = 39,
    /// The client has panicked.
    Unknown = 999,
}

/// The result of one of CUPTI's functions.
pub type CuptiResult<T = ()> = Result<T, Error>;

const NAMES: [(u32, &CStr); 10] = [
    (0, c"CUPTI_SUCCESS"),
    (Error::InvalidParameter as u32, c"CUPTI_ERROR_INVALID_PARAMETER"),
    (Error::InvalidContext as u32, c"CUPTI_ERROR_INVALID_CONTEXT"),
    (Error::MaxLimitReached as u32, c"CUPTI_ERROR_MAX_LIMIT_REACHED"),
    (Error::QueueEmpty as u32, c"CUPTI_ERROR_QUEUE_EMPTY"),
    (Error::InvalidStream as u32, c"CUPTI_ERROR_INVALID_STREAM"),
    (Error::InvalidKind as u32, c"CUPTI_ERROR_INVALID_KIND"),
    (Error::NotSupported as u32, c"CUPTI_ERROR_NOT_SUPPORTED"),
    (Error::MultipleSubscribers as u32, c"CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED"),
    (Error::Unknown as u32, c"CUPTI_ERROR_UNKNOWN"),
];

/// Returns the name of a result that the stand-in can give.
pub fn name_of(code: u32) -> CuptiResult<&'static CStr> {
    NAMES.iter().find(|(known, _)| *known == code).map(|(_, name)| *name).ok_or(Error::InvalidParameter)
}

/// Fails a feature that is not built, and names it.
pub fn refuse<T>(what: impl Display) -> CuptiResult<T> {
    warn_once(format_args!("{what} is not supported; for that, profile on the server's machine"));
    Err(Error::NotSupported)
}
