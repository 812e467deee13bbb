//! Why an operation on a volume failed, by what the caller can do about it.

use std::io;

use rustix::io::Errno;
use tonic::Code;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request can never succeed.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// It exists, and differs from what was asked for.
    #[error("{0}")]
    Differs(String),
    /// Something else has to change first.
    #[error("{0}")]
    Blocked(String),
    #[error("{0}")]
    NoRoom(String),
    #[error("{0}")]
    BadSize(String),
    #[error("the pool is unavailable: {0}")]
    NoPool(String),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::NoRoom(error.to_string())
            }
            _ => Self::Io(error),
        }
    }
}

impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) => Code::InvalidArgument,
            Error::NotFound(_) => Code::NotFound,
            Error::Differs(_) => Code::AlreadyExists,
            Error::Blocked(_) => Code::FailedPrecondition,
            Error::NoRoom(_) => Code::ResourceExhausted,
            Error::BadSize(_) => Code::OutOfRange,
            Error::NoPool(_) => Code::Unavailable,
            Error::Io(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

/// Says what a bare system call was for, as fs-err does for those of the standard library.
pub trait Doing<T> {
    fn doing(self, what: impl FnOnce() -> String) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: impl FnOnce() -> String) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), Failed { what: what(), error })
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("failed to {what}: {error}")]
struct Failed {
    what: String,
    error: io::Error,
}

/// The system's code for the error, also after [`Doing::doing`].
pub fn errno(error: &io::Error) -> Option<Errno> {
    match error.get_ref().and_then(|inner| inner.downcast_ref::<Failed>()) {
        Some(failed) => errno(&failed.error),
        None => Errno::from_io_error(error),
    }
}
