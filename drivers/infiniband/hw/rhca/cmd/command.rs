// SPDX-License-Identifier: GPL-2.0

//! What a firmware command is, its kinds of reply, and the macro that declares one.

use super::{Code, Inbox};
use crate::prelude::*;
use prm::{cmd::MAILBOX_SIZE, layout::Value};

/// The arguments of a command, other than its mailboxes.
#[derive(Default)]
pub(crate) struct Args {
    /// The immediate input. The HCR has room for it or for a mailbox, not both.
    pub(crate) param: u64,
    pub(crate) modifier: u32,
    pub(crate) op_modifier: u8,
}

impl Args {
    pub(crate) fn new(param: u64, modifier: impl Into<u32>, op_modifier: u8) -> Self {
        Self {
            param,
            modifier: modifier.into(),
            op_modifier,
        }
    }

    /// The arguments of a command that has only the `number` of its object or its port.
    pub(crate) fn about(number: impl Into<u32>) -> Self {
        Self::new(0, number, 0)
    }

    /// The same, with `layout` in the input mailbox.
    pub(crate) fn with_mailbox(
        inbox: &mut Inbox<'_>,
        layout: &impl Layout,
        number: impl Into<u32>,
    ) -> Result<Self> {
        inbox.put(layout).map(|()| Self::about(number))
    }
}

/// What it means if the firmware refuses the command that ends a [`Loan`](super::Loan).
pub(crate) enum Refusal {
    /// The card still has memory of ours, and so must be reset.
    KeepsMemory,
    /// The loan was of no memory. The failure is logged, and the card goes on.
    Logged,
    /// The same, and nothing is logged.
    Expected,
}

/// A firmware command.
pub(crate) trait Command {
    type Reply: Reply;

    const REFUSAL: Refusal = Refusal::KeepsMemory;

    fn opcode(&self) -> Code;

    /// The port that it is about, for the log.
    fn port(&self) -> Option<u8> {
        None
    }

    /// Returns the arguments, and fills the input mailbox if the command has one.
    fn input(&self, inbox: &mut Inbox<'_>) -> Result<Args>;

    /// The most bytes that [`Self::input`] writes. Only a chain of blocks can hold more than a page.
    fn input_size(&self) -> usize {
        MAILBOX_SIZE
    }

    /// The bytes that the card may write to the output mailbox.
    fn reply_size(&self) -> usize {
        Self::Reply::SIZE
    }
}

/// What a command gives back.
pub(crate) trait Reply: Sized {
    /// The bytes that it takes in the output mailbox; 0 if it has no mailbox.
    const SIZE: usize;

    /// Makes the reply. `read` fills a buffer from the start of the mailbox.
    fn parse(read: impl FnOnce(&mut [u8]) -> Result, immediate: u64) -> Result<Self>;
}

/// The reply of a command that has no output mailbox: its immediate output, if any.
pub(crate) struct Done(pub(crate) u64);

impl Reply for Done {
    const SIZE: usize = 0;

    fn parse(_: impl FnOnce(&mut [u8]) -> Result, immediate: u64) -> Result<Self> {
        Ok(Self(immediate))
    }
}

impl<L: Layout> Reply for L {
    const SIZE: usize = L::SIZE;

    fn parse(read: impl FnOnce(&mut [u8]) -> Result, _: u64) -> Result<Self> {
        let mut bytes = L::Bytes::ZERO;
        read(bytes.as_mut())?;
        Ok(L::decode(bytes.as_ref()))
    }
}

/// Bytes of a reply that are passed on, or dropped.
pub(crate) struct Bytes<const N: usize>(pub(crate) [u8; N]);

impl<const N: usize> Reply for Bytes<N> {
    const SIZE: usize = N;

    fn parse(read: impl FnOnce(&mut [u8]) -> Result, _: u64) -> Result<Self> {
        let mut bytes = [0; N];
        read(&mut bytes).map(|()| Self(bytes))
    }
}

/// Bytes of a reply that are too many for the stack.
pub(crate) struct Boxed<const N: usize>(pub(crate) KVec<u8>);

impl<const N: usize> Reply for Boxed<N> {
    const SIZE: usize = N;

    fn parse(read: impl FnOnce(&mut [u8]) -> Result, _: u64) -> Result<Self> {
        let mut bytes = KVec::from_elem(0, Self::SIZE, GFP_KERNEL)?;
        read(&mut bytes).map(|()| Self(bytes))
    }
}

/// Declares commands as `Name { members } = OPCODE -> Reply, |self, inbox| { arguments }`. A command
/// about a port has `OPCODE on member`, and `[Refusal]` after that gives [`Command::REFUSAL`].
///
/// In place of `OPCODE`, `(member)` says that a member has it.
///
/// The caller imports the `Opcode` type that has its family's codes.
macro_rules! commands {
    ($(
        $(#[$meta:meta])*
        $name:ident $(<$($life:lifetime)? $(,)? $($layout:ident)?>)? { $($member:ident: $type:ty),* }
            = $opcode:tt $(on $port:ident)? $([$refusal:ident])? -> $reply:ty
            $(, |$this:ident, $inbox:pat_param| $input:block)?;
    )*) => {$(
        $(#[$meta])*
        pub(crate) struct $name$(<$($life,)? $($layout)?>)? {$(pub(crate) $member: $type,)*}

        impl$(<$($life,)? $($layout: prm::Layout)?>)? $crate::cmd::Command
            for $name$(<$($life,)? $($layout)?>)?
        {
            type Reply = $reply;

            $(const REFUSAL: $crate::cmd::Refusal = $crate::cmd::Refusal::$refusal;)?

            fn opcode(&self) -> $crate::cmd::Code {
                commands!(@opcode self, $opcode).into()
            }

            $(fn port(&self) -> Option<u8> {
                (self.$port != 0).then_some(self.$port)
            })?

            commands!(@input $($this, $inbox, $input)?);
        }
    )*};
    (@opcode $this:ident, ($member:ident)) => { $this.$member };
    (@opcode $this:ident, $opcode:ident) => { Opcode::$opcode };
    (@input) => {
        fn input(&self, _: &mut $crate::cmd::Inbox<'_>) -> Result<$crate::cmd::Args> {
            Ok(Default::default())
        }
    };
    (@input $this:ident, $inbox:pat_param, $input:block) => {
        fn input(&self, $inbox: &mut $crate::cmd::Inbox<'_>) -> Result<$crate::cmd::Args> {
            let $this = self;
            Ok($input)
        }
    };
}
pub(crate) use commands;
