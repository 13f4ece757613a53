// SPDX-License-Identifier: GPL-2.0

//! Why a command failed, in terms that fit every family.

use crate::prelude::*;
use core::fmt;

/// A command's immediate output, or why it has none.
pub(crate) type Outcome = Result<u64, Cause>;

/// An opcode or a status of a family's firmware, with its name if it has one.
#[derive(Clone, Copy)]
pub(crate) struct Code {
    pub(crate) value: u16,
    pub(crate) name: Option<&'static str>,
}

impl Code {
    pub(crate) fn new(value: impl Into<u16>, name: Option<&'static str>) -> Self {
        let value = value.into();
        Self { value, name }
    }
}

impl PartialEq for Code {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            Some(name) => f.write_str(name),
            None => write!(f, "{:#x}", self.value),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cause {
    /// The firmware refused it with this status and this immediate output.
    Status(Code, u64),
    /// The firmware refused it with this status, and a syndrome that its vendor can look up.
    Syndrome(Code, u32),
    /// The card did not pass it to its firmware, for this reason.
    Undelivered(Code),
    /// What came back has another command's token. The firmware may yet run this one.
    WrongToken,
    /// It was posted and did not complete. The firmware may yet run it.
    Timeout,
    /// It was not posted, because the go bit stayed set.
    Busy,
    /// It was not posted, because every slot has had a command that timed out.
    NoSlot,
    /// The card's registers read as all ones.
    Gone,
    /// The card has been stopped.
    Stopped,
    /// Its input or its reply could not be made.
    Driver(Error),
}

impl From<Error> for Cause {
    fn from(error: Error) -> Self {
        Self::Driver(error)
    }
}

impl Cause {
    /// Whether the card has failed to answer, as only a dead one does.
    pub(super) fn is_silence(self) -> bool {
        use Cause::*;
        match self {
            Timeout | Busy | NoSlot | Gone | WrongToken => true,
            Status(..) | Syndrome(..) | Undelivered(_) | Stopped | Driver(_) => false,
        }
    }

    /// Its errno. `of_status` gives that of a refusal by the firmware.
    pub(super) fn errno(self, of_status: impl FnOnce(Code) -> Error) -> Error {
        match self {
            Self::Status(status, _) | Self::Syndrome(status, _) => of_status(status),
            Self::Timeout | Self::Busy | Self::NoSlot => ETIMEDOUT,
            Self::Gone | Self::Stopped | Self::Undelivered(_) | Self::WrongToken => EIO,
            Self::Driver(error) => error,
        }
    }
}

/// A command that has failed.
#[derive(Clone, Copy)]
pub(crate) struct Failure {
    pub(super) opcode: Code,
    pub(super) port: Option<u8>,
    pub(crate) cause: Cause,
    pub(crate) errno: Error,
}

impl Failure {
    /// Whether the firmware refused the command with `status`.
    pub(crate) fn is(&self, status: impl Into<Code>) -> bool {
        matches!(self.cause, Cause::Status(given, _) if given == status.into())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(port) = self.port {
            write!(f, "port {port}: ")?;
        }
        write!(f, "{} failed: {}", self.opcode, self.cause)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Cause::Status(status, _) => write!(f, "{status}"),
            Cause::Syndrome(status, syndrome) => write!(f, "{status}, syndrome {syndrome:#x}"),
            Cause::Undelivered(delivery) => write!(f, "not delivered: {delivery}"),
            Cause::WrongToken => f.write_str("not delivered: BAD_TOKEN"),
            Cause::Timeout => f.write_str("timed out"),
            Cause::Busy => f.write_str("the go bit stays set"),
            Cause::NoSlot => f.write_str("every command slot has timed out"),
            Cause::Gone => f.write_str("the card does not answer"),
            Cause::Stopped => f.write_str("the card is stopped"),
            Cause::Driver(error) => write!(f, "{error:?}"),
        }
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_failure)]
mod tests {
    use super::*;
    use kernel::str::CString;

    fn failure(cause: Cause) -> Failure {
        Failure {
            opcode: Code::new(0x24u16, Some("MAD_IFC")),
            port: None,
            cause,
            errno: cause.errno(|_| EBUSY),
        }
    }

    #[test]
    fn a_time_out_is_not_taken_for_a_status() {
        let timeout = failure(Cause::Timeout);
        assert!(!timeout.is(Code::new(0u16, None)));
        assert_eq!(timeout.errno, ETIMEDOUT);
    }

    #[test]
    fn the_message_names_the_opcode_and_the_status() -> Result {
        let text = |status: u16, name| {
            let failure = failure(Cause::Status(Code::new(status, name), 0));
            CString::try_from_fmt(format_args!("{failure}"))
        };
        let named = text(0x30, Some("BAD_PKT"))?;
        assert_eq!(named.to_bytes(), b"MAD_IFC failed: BAD_PKT");
        assert_eq!(text(0x77, None)?.to_bytes(), b"MAD_IFC failed: 0x77");
        Ok(())
    }
}
