// SPDX-License-Identifier: GPL-2.0

//! The slots of commands that can be in flight together.
//!
//! A command's token is its slot's index plus a multiple of the number of slots, which grows with
//! each use. An event counts only if it has the token of a command that is being waited for.
//!
//! A slot whose command timed out is retired with its mailboxes, as the firmware may still use
//! them. Only the card's next start, which begins with a reset, has new ones.

use super::{Cause, Outcome};
use crate::{pci::StopListener, prelude::*};
use core::fmt;
use kernel::io::poll::read_poll_timeout;
use kext::{completion::Completion, semaphore::Semaphore};

#[derive(Clone, Copy, PartialEq)]
enum SlotState {
    Free,
    /// A thread has the slot, and the firmware does not.
    Claimed,
    Posted,
    Finished(Outcome),
    Retired,
}

struct Slot<M> {
    state: SlotState,
    token: u16,
    /// `None` while a [`Claim`] has them.
    mailboxes: Option<M>,
}

impl<M> Slot<M> {
    fn is_given_up(&self) -> bool {
        self.state == SlotState::Retired && self.mailboxes.is_some()
    }
}

struct Table<M> {
    /// New commands may use slots.
    open: bool,
    slots: KVec<Slot<M>>,
}

#[pin_data]
pub(super) struct Slots<M> {
    #[pin]
    table: SpinLockIrq<Table<M>>,
    /// Counts the free slots, and is 1 when all are retired, so that waiters wake and fail.
    #[pin]
    free: Semaphore,
    /// One for each slot, completed when it becomes finished.
    finished: KVec<Pin<KBox<Completion>>>,
}

impl<M: Unpin> Slots<M> {
    /// Makes `count` slots, which is a power of two. They start closed.
    pub(super) fn new(count: u32, mut mailboxes: impl FnMut() -> Result<M>) -> Result<Arc<Self>> {
        let (mut slots, mut finished) = (KVec::new(), KVec::new());
        let count = u16::try_from(count)?;
        for token in 0..count {
            let slot = Slot {
                state: SlotState::Free,
                token,
                mailboxes: Some(mailboxes()?),
            };
            slots.push(slot, GFP_KERNEL)?;
            finished.push(KBox::pin_init(Completion::new(), GFP_KERNEL)?, GFP_KERNEL)?;
        }
        let init = pin_init!(Self {
            table <- new_spinlock_irq!(Table { open: false, slots }),
            free <- Semaphore::new(count),
            finished,
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn open(&self) {
        self.table.lock().open = true;
    }

    /// Lets no new command in, and waits for those in flight.
    pub(super) fn close(&self, timeout: Delta) {
        self.table.lock().open = false;
        let is_idle = |slot: &Slot<M>| slot.mailboxes.is_some();
        let idle = || Ok(self.table.lock().slots.iter().all(is_idle));
        // A command that is left will time out by itself, and retire its slot.
        let _ = read_poll_timeout(idle, |&idle| idle, Delta::from_millis(1), timeout);
    }

    /// Waits for a free slot, behind those who came earlier. Gives `None` if the slots are closed.
    ///
    /// The wait needs no deadline, as each slot's holder has a deadline. A long wait is no sign of a
    /// dead card: any user can cause one.
    pub(super) fn claim(&self) -> Result<Option<Claim<'_, M>>, Cause> {
        if !self.table.lock().open {
            return Ok(None);
        }
        self.free.down();

        let mut table = self.table.lock();
        let open = table.open;
        let mut slots = table.slots.iter_mut().enumerate();
        let free = slots.find(|(_, slot)| open && slot.state == SlotState::Free);
        let Some((index, slot)) = free else {
            // The next waiter must find the same.
            self.free.up();
            return if open { Err(Cause::NoSlot) } else { Ok(None) };
        };
        slot.state = SlotState::Claimed;
        slot.token = slot.token.wrapping_add(self.finished.len() as u16);
        Ok(Some(Claim {
            slots: self,
            index,
            mailboxes: slot.mailboxes.take(),
        }))
    }

    /// Gives `result` to each posted command that `matches`. Returns whether there was one.
    fn wake(&self, matches: impl Fn(u16) -> bool, result: Outcome) -> bool {
        let mut table = self.table.lock();
        let mut woke = false;
        for (slot, finished) in table.slots.iter_mut().zip(&self.finished) {
            if matches(slot.token) && slot.state == SlotState::Posted {
                slot.state = SlotState::Finished(result);
                finished.complete();
                woke = true;
            }
        }
        woke
    }

    /// Finishes the command with this token. Returns whether there was one.
    pub(super) fn finish(&self, token: u16, outcome: Outcome) -> bool {
        self.wake(|posted| posted == token, outcome)
    }

    pub(super) fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "slot  token state")?;
        for (index, slot) in self.table.lock().slots.iter().enumerate() {
            let state = match slot.state {
                SlotState::Free => "free",
                SlotState::Claimed | SlotState::Finished(_) => "claimed",
                SlotState::Posted => "posted",
                SlotState::Retired => "retired",
            };
            writeln!(f, "{index:4} {:#06x} {state}", slot.token)?;
        }
        Ok(())
    }
}

impl<M: Send + Unpin> StopListener for Slots<M> {
    /// Fails every command in flight.
    fn stopped(&self) {
        self.wake(|_| true, Err(Cause::Stopped));
    }
}

/// The use of a slot and its mailboxes.
pub(super) struct Claim<'a, M: Unpin> {
    slots: &'a Slots<M>,
    index: usize,
    mailboxes: Option<M>,
}

impl<M: Unpin> Claim<'_, M> {
    pub(super) fn mailboxes(&self) -> Result<&M> {
        self.mailboxes.as_ref().ok_or(EINVAL)
    }

    pub(super) fn mailboxes_mut(&mut self) -> Result<&mut M> {
        self.mailboxes.as_mut().ok_or(EINVAL)
    }

    fn with_slot<R>(&self, access: impl FnOnce(&mut Slot<M>) -> R) -> Result<R> {
        let mut table = self.slots.table.lock();
        table.slots.get_mut(self.index).map(access).ok_or(EINVAL)
    }

    /// The slot's index, and the token of this use.
    pub(super) fn place(&self) -> Result<(usize, u16)> {
        self.with_slot(|slot| (self.index, slot.token))
    }

    /// Calls `post` with the token, and waits for the event. If `post` fails, it posted nothing.
    pub(super) fn run(
        &self,
        timeout: Delta,
        post: impl FnOnce(u16) -> Result<(), Cause>,
    ) -> Outcome {
        let finished = self.slots.finished.get(self.index).ok_or(EINVAL)?;
        let token = self.with_slot(|slot| {
            slot.state = SlotState::Posted;
            slot.token
        })?;
        let posted = post(token);
        let woken = posted.is_ok() && finished.wait(timeout).is_ok();

        let state = self.with_slot(|slot| {
            let next = match slot.state {
                SlotState::Posted if posted.is_ok() => SlotState::Retired,
                _ => SlotState::Claimed,
            };
            core::mem::replace(&mut slot.state, next)
        })?;
        let SlotState::Finished(result) = state else {
            return posted.and(Err(Cause::Timeout));
        };
        if !woken {
            // The event came after the wait. Its count must not wake the slot's next command.
            finished.wait(Delta::ZERO)?;
        }
        posted.and(result)
    }
}

impl<M: Unpin> Drop for Claim<'_, M> {
    fn drop(&mut self) {
        let mut table = self.slots.table.lock();
        if let Some(slot) = table.slots.get_mut(self.index) {
            slot.mailboxes = self.mailboxes.take();
            if slot.state != SlotState::Retired {
                slot.state = SlotState::Free;
                self.slots.free.up();
            } else if table.slots.iter().all(Slot::is_given_up) {
                self.slots.free.up();
            }
        }
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_slots)]
mod tests {
    use super::*;

    const BRIEF: Delta = Delta::from_millis(1);

    /// Open slots whose mailboxes are the numbers from 0.
    fn slots(count: u32) -> Result<Arc<Slots<u32>>> {
        let mut numbers = 0..;
        let slots = Slots::new(count, || numbers.next().ok_or(EINVAL))?;
        slots.open();
        Ok(slots)
    }

    fn claim(slots: &Slots<u32>) -> Result<Claim<'_, u32>> {
        slots.claim().ok().flatten().ok_or(EBUSY)
    }

    /// Runs a command during which `firmware` acts. Gives its token and its result.
    fn run(slots: &Slots<u32>, firmware: impl FnOnce(u16)) -> Result<(u16, Outcome)> {
        let mut seen = 0;
        let result = claim(slots)?.run(BRIEF, |token| {
            seen = token;
            firmware(token);
            Ok(())
        });
        Ok((seen, result))
    }

    #[test]
    fn tokens_wrap_and_keep_their_slot() -> Result {
        let slots = slots(64)?;
        let _first = claim(&slots)?;
        for round in 1..=1030u32 {
            let (token, result) = run(&slots, |token| {
                assert!(slots.finish(token, Ok(round.into())))
            })?;
            assert_eq!(u32::from(token), (round * 64 + 1) % 0x10000);
            assert!(result == Ok(round.into()));
        }
        Ok(())
    }

    #[test]
    fn a_stray_event_finishes_nothing() -> Result {
        let slots = slots(4)?;
        assert!((0..16).all(|token| !slots.finish(token, Ok(0))));
        let (old, _) = run(&slots, |token| assert!(slots.finish(token, Ok(1))))?;
        let (_, result) = run(&slots, |token| {
            assert!(!slots.finish(old, Ok(2)));
            assert!(slots.finish(token, Ok(3)));
            assert!(!slots.finish(token, Ok(4)));
        })?;
        assert!(result == Ok(3));
        Ok(())
    }

    #[test]
    fn a_time_out_retires_the_slot_and_its_mailboxes() -> Result {
        let slots = slots(2)?;
        let (late, result) = run(&slots, |_| {})?;
        assert!(result == Err(Cause::Timeout));
        assert!(!slots.finish(late, Ok(0)));
        let other = claim(&slots)?;
        assert_eq!(*other.mailboxes()?, 1);
        assert!(other.run(BRIEF, |_| Ok(())) == Err(Cause::Timeout));
        drop(other);
        assert!((0..3).all(|_| matches!(slots.claim(), Err(Cause::NoSlot))));
        Ok(())
    }

    #[test]
    fn a_slot_that_is_given_back_is_the_next_to_be_claimed() -> Result {
        let slots = slots(2)?;
        let (first, _second) = (claim(&slots)?, claim(&slots)?);
        drop(first);
        assert_eq!(*claim(&slots)?.mailboxes()?, 0);
        Ok(())
    }

    #[test]
    fn a_command_that_was_not_posted_frees_its_slot() -> Result {
        let slots = slots(1)?;
        let result = claim(&slots)?.run(BRIEF, |token| {
            assert!(slots.finish(token, Ok(0)));
            Err(Cause::Busy)
        });
        assert!(result == Err(Cause::Busy));
        // The stray event above must not count for this command.
        assert!(run(&slots, |_| {})?.1 == Err(Cause::Timeout));
        Ok(())
    }

    #[test]
    fn a_reset_fails_the_commands_in_flight() -> Result {
        let slots = slots(2)?;
        assert!(run(&slots, |_| slots.stopped())?.1 == Err(Cause::Stopped));
        Ok(())
    }

    #[test]
    fn closed_slots_send_commands_to_be_polled() -> Result {
        let slots = slots(1)?;
        slots.close(BRIEF);
        assert!(matches!(slots.claim(), Ok(None)));
        slots.open();
        assert!(claim(&slots).is_ok());
        Ok(())
    }
}
