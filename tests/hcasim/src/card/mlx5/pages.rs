// SPDX-License-Identifier: GPL-2.0

//! Owns the host's pages that firmware holds, and its requests for more or fewer while it runs.

use super::{
    call::{arguments, page_numbers, reply_inline, Call, Stage},
    eq, PAGE,
};
use crate::{
    card::{
        function::{tables::Tables, Function},
        outcome::{require, unknown_command, Outcome, Refusal},
        transport::eq::Events,
    },
    profile::Profile,
};
use prm::{
    mlx5::{self, EventType, PageAddress, PageRequest, PagesReturned, Status, INLINE_SIZE},
    Layout,
};
use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

/// The most pages that one command gives back, so that a driver must ask until it has them all.
const MOST_RETURNED: usize = 500;
/// How long firmware makes do without the pages that it has asked for.
const PATIENCE: Duration = Duration::from_secs(30);

/// A page request event that has had no answer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Request {
    More(Instant),
    /// The host has said that it has none to give.
    Refused,
    Fewer,
}

#[derive(Default)]
pub struct Pages {
    /// By their numbers on the bus.
    held: BTreeSet<u64>,
    request: Option<Request>,
}

/// The pages that firmware needs to boot, or to be opened too.
fn needed_at_start(profile: &Profile, to_open: bool) -> usize {
    let pages = profile.mlx5.pages;
    pages.boot as usize + if to_open { pages.init as usize } else { 0 }
}

/// The pages that an open function needs for `load` keys and queues.
fn needed(profile: &Profile, load: usize) -> usize {
    let pages = profile.mlx5.pages;
    let steps = load.checked_div(pages.objects_per_step.into()).unwrap_or(0);
    needed_at_start(profile, true) + steps * usize::from(pages.step)
}

/// Writes to a page, so that one which the card cannot reach is noticed.
fn use_page(tables: &Tables, page: u64) -> Outcome {
    Ok(tables.memory.write(page * PAGE, &[0xfe; PAGE as usize])?)
}

impl Pages {
    pub fn count(&self) -> usize {
        self.held.len()
    }

    pub fn bytes(&self) -> u64 {
        self.count() as u64 * PAGE
    }

    fn lacking(&self, profile: &Profile, to_open: bool) -> usize {
        needed_at_start(profile, to_open).saturating_sub(self.count())
    }

    /// Those that an open function can do without. It keeps half a step's worth of room, so that
    /// one object which comes and goes does not move pages each time.
    fn spare(&self, profile: &Profile, load: usize) -> usize {
        let room = usize::from(profile.mlx5.pages.objects_per_step / 2);
        self.count().saturating_sub(needed(profile, load + room))
    }

    /// Requires the pages to boot, or to be opened too.
    pub fn require(&self, profile: &Profile, to_open: bool) -> Outcome {
        let lacking = self.lacking(profile, to_open);
        require!(
            lacking == 0,
            Order,
            Status::NO_RESOURCES,
            "firmware lacks {lacking} of the pages that it needs"
        );
        Ok(())
    }

    /// Fails a command that makes an object if the host has not given what firmware asked for.
    /// Firmware then asks again.
    pub fn find_memory(&mut self, function: &Function) -> Outcome {
        match self.request {
            Some(Request::More(since)) if function.now < since + PATIENCE => Ok(()),
            None | Some(Request::Fewer) => Ok(()),
            Some(_) => {
                self.request = None;
                Err(Refusal::blameless(Status::NO_RESOURCES.0))
            }
        }
    }

    pub fn forget_request(&mut self) {
        self.request = None;
    }

    /// Sends a page request event if one is due, and none awaits its answer.
    pub fn balance(&mut self, function: &mut Function, events: &mut Events, load: usize) {
        let profile = &function.profile;
        let asks = profile.mlx5.pages.step != 0 && eq::takes(events, EventType::PAGE_REQUEST);
        if !asks || self.request.is_some() {
            return;
        }
        let lacking = needed(profile, load).saturating_sub(self.count());
        let counts = &mut function.monitor.stats.runtime_pages;
        let (request, count) = match (lacking, self.spare(profile, load)) {
            (0, 0) => return,
            (0, spare) => {
                counts.offered += spare as u64;
                (Request::Fewer, (spare as u32).wrapping_neg())
            }
            _ => {
                counts.asked += lacking as u64;
                (Request::More(function.now), lacking as u32)
            }
        };
        self.request = Some(request);
        eq::raise(
            function,
            events,
            EventType::PAGE_REQUEST,
            PageRequest { function: 0, count },
        );
    }

    pub fn query(&self, function: &Function, call: &mut Call<'_>) -> Outcome {
        let to_open = match call.modifier {
            mlx5::BOOT_PAGES => false,
            mlx5::INIT_PAGES => self.require(&function.profile, false).map(|()| true)?,
            _ => return Err(unknown_command()),
        };
        let count = self
            .lacking(&function.profile, to_open)
            .try_into()
            .unwrap_or(u32::MAX);
        reply_inline(&function.monitor, call, mlx5::Pages { function: 0, count })
    }

    pub fn manage(&mut self, function: &mut Function, load: usize, call: &mut Call<'_>) -> Outcome {
        let mlx5::Pages {
            function: id,
            count,
        } = arguments(function, call)?;
        require!(id == 0, Parameter, BAD_PARAM, "there is no function {id}");
        let (count, before) = (count as usize, self.count());
        match call.modifier {
            mlx5::CANNOT_GIVE_PAGES => {
                if let Some(request @ Request::More(_)) = &mut self.request {
                    *request = Request::Refused;
                }
                return Ok(());
            }
            mlx5::GIVE_PAGES => self.accept(&function.tables, call, count)?,
            mlx5::TAKE_PAGES if call.stage == Stage::Open => {
                require!(
                    self.request == Some(Request::Fewer),
                    Order,
                    BAD_SYS_STATE,
                    "an open function needs the pages that it has not offered"
                );
                // It may have found a use for some since the offer.
                self.give_back(
                    function,
                    call,
                    count.min(self.spare(&function.profile, load)),
                )?
            }
            mlx5::TAKE_PAGES => self.give_back(function, call, count)?,
            _ => return Err(unknown_command()),
        }
        if call.stage == Stage::Open {
            let counts = &mut function.monitor.stats.runtime_pages;
            counts.given += self.count().saturating_sub(before) as u64;
            counts.returned += before.saturating_sub(self.count()) as u64;
        }
        self.request = None;
        Ok(())
    }

    fn accept(&mut self, tables: &Tables, call: &Call<'_>, count: usize) -> Outcome {
        let mut new = BTreeSet::new();
        for page in page_numbers(call.payload(count * PageAddress::SIZE)?)? {
            let fresh = !self.held.contains(&page) && new.insert(page);
            require!(
                fresh,
                ObjectState,
                BAD_PARAM,
                "firmware has page {page:#x} already"
            );
            use_page(tables, page)?;
        }
        self.held.extend(new);
        Ok(())
    }

    /// The lowest pages go first, which need not be the last that came.
    fn give_back(&mut self, function: &Function, call: &mut Call<'_>, count: usize) -> Outcome {
        let pages = Vec::from_iter(self.held.iter().copied().take(count.min(MOST_RETURNED)));
        pages
            .iter()
            .try_for_each(|&page| use_page(&function.tables, page))?;
        let list = pages.iter().flat_map(|&page| PageAddress { page }.encode());
        call.put(INLINE_SIZE, &Vec::from_iter(list))?;
        reply_inline(
            &function.monitor,
            call,
            PagesReturned {
                count: pages.len() as u32,
            },
        )?;
        for page in pages {
            self.held.remove(&page);
        }
        Ok(())
    }
}
