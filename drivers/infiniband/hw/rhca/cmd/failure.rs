// SPDX-License-Identifier: GPL-2.0

//! Why a command failed.

use super::Command;
use core::fmt;
use kernel::prelude::*;
use prm::{
    checked::Format,
    cmd::{self, Status},
    mlx5,
};

/// A command's code, in the set of its card.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Opcode {
    Hcr(cmd::Opcode),
    Mlx5(mlx5::Opcode),
}

impl Opcode {
    pub(super) fn number(self) -> u16 {
        match self {
            Self::Hcr(opcode) => opcode.0,
            Self::Mlx5(opcode) => opcode.0,
        }
    }
}

impl From<cmd::Opcode> for Opcode {
    fn from(opcode: cmd::Opcode) -> Self {
        Self::Hcr(opcode)
    }
}

impl From<mlx5::Opcode> for Opcode {
    fn from(opcode: mlx5::Opcode) -> Self {
        Self::Mlx5(opcode)
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hcr(opcode) => opcode.fmt(f),
            Self::Mlx5(opcode) => opcode.fmt(f),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cause {
    /// The firmware refused it, with this immediate output.
    Status(Status, u64),
    /// mlx5 firmware refused it.
    Syndrome(mlx5::Status, u32),
    /// An mlx5 card did not pass it to its firmware.
    Undelivered(mlx5::Delivery),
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

#[derive(Clone, Copy)]
pub(crate) struct Failure {
    pub(crate) opcode: Opcode,
    /// The command's name on this card, if that is not the opcode's.
    alias: Option<&'static str>,
    port: Option<u8>,
    pub(crate) cause: Cause,
}

impl Failure {
    pub(super) fn new(command: &impl Command, format: Format, cause: Cause) -> Self {
        let opcode = command.opcode();
        Self {
            opcode,
            alias: match (opcode, format) {
                (Opcode::Hcr(opcode), Format::ConnectX) => opcode.connectx_name(),
                _ => None,
            },
            port: command.port(),
            cause,
        }
    }

    pub(crate) fn is(&self, status: Status) -> bool {
        matches!(self.cause, Cause::Status(given, _) if given == status)
    }

    /// Whether the card has failed to answer, as only a dead one does.
    pub(crate) fn is_silence(&self) -> bool {
        match self.cause {
            Cause::Timeout | Cause::Busy | Cause::NoSlot | Cause::Gone => true,
            // What came back is not this command's, which may yet run.
            Cause::Undelivered(delivery) => delivery == mlx5::Delivery::BAD_TOKEN,
            Cause::Status(..) | Cause::Syndrome(..) | Cause::Stopped | Cause::Driver(_) => false,
        }
    }

    /// For a status, the errno that programs get from the family's C driver.
    pub(crate) fn errno(&self, format: Format) -> Error {
        let status = match self.cause {
            Cause::Status(status, _) => status,
            Cause::Timeout | Cause::Busy | Cause::NoSlot => return ETIMEDOUT,
            Cause::Syndrome(status, _) => return mlx5_errno(status),
            Cause::Gone | Cause::Stopped | Cause::Undelivered(_) => return EIO,
            Cause::Driver(error) => return error,
        };
        match (status, format == Format::ConnectX) {
            (Status::INTERNAL_ERR, _) => EIO,
            (Status::BAD_OP, _) => EPERM,
            (Status::BAD_PARAM | Status::BAD_QP_STATE, _) | (Status::BAD_PKT, true) => EINVAL,
            (Status::BAD_SYS_STATE, _) => ENXIO,
            (Status::BAD_RESOURCE | Status::BAD_RES_STATE | Status::BAD_INDEX, _) => EBADF,
            (Status::RESOURCE_BUSY | Status::REG_BOUND, _) => EBUSY,
            (Status::EXCEED_LIM | Status::BAD_SIZE, _) | (Status::DDR_MEM_ERR, false) => ENOMEM,
            (Status::BAD_NVMEM | Status::BAD_SEG_PARAM, _) => EFAULT,
            (Status::LAM_NOT_PRE, _) => EAGAIN,
            (Status::BAD_PKT, false) => EBADMSG,
            (Status::ICM_ERROR, true) => ENFILE,
            (Status::MULTI_FUNC_REQ, true) => EACCES,
            (_, true) => EIO,
            (_, false) => EINVAL,
        }
    }
}

fn mlx5_errno(status: mlx5::Status) -> Error {
    use mlx5::Status as S;
    match status {
        S::BAD_OP | S::BAD_PARAM | S::BAD_RESOURCE | S::BAD_RES_STATE | S::BAD_INDEX => EINVAL,
        S::BAD_QP_STATE | S::BAD_PKT | S::BAD_SIZE => EINVAL,
        S::RESOURCE_BUSY => EBUSY,
        S::NOT_READY | S::NO_RESOURCES => EAGAIN,
        S::EXCEED_LIM => ENOMEM,
        _ => EIO,
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(port) = self.port {
            write!(f, "port {port}: ")?;
        }
        match self.alias {
            Some(name) => f.write_str(name),
            None => self.opcode.fmt(f),
        }?;
        write!(f, " failed: {}", self.cause)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Cause::Status(status, _) => write!(f, "{status}"),
            Cause::Syndrome(status, syndrome) => write!(f, "{status}, syndrome {syndrome:#x}"),
            Cause::Undelivered(delivery) => write!(f, "not delivered: {delivery}"),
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
#[kunit_tests(rhca_status)]
mod tests {
    use super::*;
    use kernel::str::CString;

    fn failure(status: u8) -> Failure {
        Failure {
            opcode: cmd::Opcode::MAD_IFC.into(),
            alias: None,
            port: None,
            cause: Cause::Status(Status(status), 0),
        }
    }

    #[test]
    fn each_status_has_the_errno_of_the_c_driver() {
        let table = [
            (0x01, EIO, EIO),
            (0x02, EPERM, EPERM),
            (0x03, EINVAL, EINVAL),
            (0x04, ENXIO, ENXIO),
            (0x05, EBADF, EBADF),
            (0x06, EBUSY, EBUSY),
            (0x07, ENOMEM, EIO),
            (0x08, ENOMEM, ENOMEM),
            (0x09, EBADF, EBADF),
            (0x0a, EBADF, EBADF),
            (0x0b, EFAULT, EFAULT),
            (0x0c, EINVAL, ENFILE),
            (0x10, EINVAL, EINVAL),
            (0x20, EFAULT, EFAULT),
            (0x21, EBUSY, EBUSY),
            (0x22, EAGAIN, EAGAIN),
            (0x30, EBADMSG, EINVAL),
            (0x40, ENOMEM, ENOMEM),
            (0x50, EINVAL, EACCES),
        ];
        for status in 1..=u8::MAX {
            let known = table.iter().find(|row| row.0 == status);
            let (_, mthca, mlx4) = known.copied().unwrap_or((status, EINVAL, EIO));
            assert_eq!(failure(status).errno(Format::Tavor), mthca);
            assert_eq!(failure(status).errno(Format::MemFree), mthca);
            assert_eq!(failure(status).errno(Format::ConnectX), mlx4);
        }
    }

    #[test]
    fn a_time_out_is_not_taken_for_a_status() {
        let timeout = Failure {
            cause: Cause::Timeout,
            ..failure(0)
        };
        assert!(!timeout.is(Status::RESOURCE_BUSY));
        assert_eq!(timeout.errno(Format::MemFree), ETIMEDOUT);
    }

    #[test]
    fn the_message_names_the_opcode_and_the_status() -> Result {
        let text = |status| CString::try_from_fmt(format_args!("{}", failure(status)));
        assert_eq!(text(0x30)?.to_bytes(), b"MAD_IFC failed: BAD_PKT");
        assert_eq!(text(0x77)?.to_bytes(), b"MAD_IFC failed: 0x77");
        Ok(())
    }
}
