// SPDX-License-Identifier: GPL-2.0

//! Following the calls into drivers: each lasts until it returns, with all that it calls itself, but
//! without the interrupts that come meanwhile.

use crate::x86::Kind;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

#[derive(Clone, Copy)]
pub struct Instruction {
    pub address: u64,
    pub len: u8,
    pub kind: Kind,
}

#[derive(Default)]
pub struct Call {
    /// The address and the number of instructions of each block that it ran: those between two jumps.
    blocks: Vec<[u64; 2]>,
    /// The address of each atomic operation's operand.
    atomics: Vec<u64>,
    mmio: u64,
    /// How many blocks it had begun when it ran `marker::REACHED`, or 0.
    reached: usize,
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut object = f.debug_map();
        object.entry(&"blocks", &self.blocks);
        object.entry(&"atomics", &self.atomics);
        object.entry(&"mmio", &self.mmio);
        object.entry(&"reached", &self.reached).finish()
    }
}

/// A call that has not returned.
#[derive(Clone, Copy)]
struct Running {
    index: usize,
    /// The returns that will end it.
    depth: u32,
}

#[derive(Default)]
struct Processor {
    running: Option<Running>,
    /// Each interrupted call, and where it will go on.
    interrupted: Vec<(Running, u64)>,
    previous: Option<Instruction>,
}

pub struct Window {
    drivers: &'static [RangeInclusive<u64>],
    processors: BTreeMap<u32, Processor>,
    pub calls: Vec<Call>,
}

impl Window {
    pub fn new(drivers: &'static [RangeInclusive<u64>]) -> Self {
        Self {
            drivers,
            processors: BTreeMap::new(),
            calls: Vec::new(),
        }
    }

    /// Processor `cpu` is about to run the `next` instruction.
    pub fn run(&mut self, cpu: u32, next: Instruction) {
        let cpu = self.processors.entry(cpu).or_default();
        let previous = cpu.previous.replace(next);
        let resumes = |&(_, address): &(Running, u64)| address == next.address;
        match (previous.map(|previous| previous.kind), &mut cpu.running) {
            (Some(Kind::Call), Some(running)) => running.depth += 1,
            (Some(Kind::Return), Some(running)) => running.depth -= 1,
            (Some(Kind::InterruptReturn), None) if cpu.interrupted.last().is_some_and(resumes) => {
                cpu.running = cpu.interrupted.pop().map(|(running, _)| running);
            }
            _ => {}
        }
        cpu.running.take_if(|running| running.depth == 0);
        let mut drivers = self.drivers.iter();
        if cpu.running.is_none() && drivers.any(|driver| driver.contains(&next.address)) {
            let index = self.calls.len();
            cpu.running = Some(Running { index, depth: 1 });
            self.calls.push(Call::default());
        }
        // QEMU may run a string instruction again for each element.
        let repeats = |it: Instruction| it.kind == Kind::Repeated && it.address == next.address;
        let leads_here = |it: Instruction| it.address + u64::from(it.len) == next.address;
        if let Some(running) = cpu.running.filter(|_| !previous.is_some_and(repeats)) {
            let blocks = &mut self.calls[running.index].blocks;
            match blocks.last_mut() {
                Some([_, count]) if previous.is_some_and(leads_here) => *count += 1,
                _ => blocks.push([next.address, 1]),
            }
        }
    }

    /// Processor `cpu` takes an interrupt before the instruction at `address`.
    pub fn interrupt(&mut self, cpu: u32, address: u64) {
        let cpu = self.processors.entry(cpu).or_default();
        let last = cpu.previous.take().map(|previous| previous.kind);
        if let Some(mut running) = cpu.running.take() {
            running.depth += u32::from(last == Some(Kind::Call));
            running.depth -= u32::from(last == Some(Kind::Return));
            cpu.interrupted.push((running, address));
        }
    }

    fn with_call(&mut self, cpu: u32, change: impl FnOnce(&mut Call)) {
        if let Some(running) = self.processors.get(&cpu).and_then(|cpu| cpu.running) {
            change(&mut self.calls[running.index]);
        }
    }

    pub fn atomic(&mut self, cpu: u32, address: u64) {
        self.with_call(cpu, |call| call.atomics.push(address));
    }

    pub fn mmio(&mut self, cpu: u32) {
        self.with_call(cpu, |call| call.mmio += 1);
    }

    pub fn reached(&mut self, cpu: u32) {
        self.with_call(cpu, |call| call.reached = call.blocks.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(window: &mut Window, instructions: &[(u64, Kind)]) {
        for &(address, kind) in instructions {
            window.run(
                0,
                Instruction {
                    address,
                    len: 7,
                    kind,
                },
            );
        }
    }

    fn addresses(window: &Window) -> Vec<Vec<u64>> {
        let of_call = |call: &Call| call.blocks.iter().map(|block| block[0]).collect();
        window.calls.iter().map(of_call).collect()
    }

    #[test]
    fn a_call_has_what_it_calls_but_not_its_interrupts() {
        let window = &mut Window::new(&[100..=199]);
        run(window, &[(1, Kind::Call), (100, Kind::Call)]);
        window.interrupt(0, 2);
        run(window, &[(9, Kind::Call), (150, Kind::Return)]);
        run(window, &[(10, Kind::InterruptReturn), (2, Kind::Repeated)]);
        run(window, &[(2, Kind::Repeated), (3, Kind::Return)]);
        run(window, &[(101, Kind::Return), (4, Kind::Other)]);
        assert_eq!(addresses(window), [vec![100, 2, 3, 101], vec![150]]);
    }
}
