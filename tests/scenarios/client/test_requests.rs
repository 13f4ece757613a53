// SPDX-License-Identifier: GPL-2.0

//! Posts each kind of kernel work request, with each flag, and logs the completions.
//!
//! It does all its work while it is loaded, on the only device, and fails to load if a request
//! fails. It waits for each completion, so the card fetches the same WQEs in every run.

#[path = "test_requests/costs.rs"]
mod costs;
#[path = "test_requests/edges.rs"]
mod edges;
#[path = "../../count/src/marker.rs"]
mod marker;
#[path = "test_requests/objects.rs"]
mod objects;

use core::mem::zeroed;
use kernel::{
    error::from_result,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
    types::Opaque,
};
use objects::{Ah, Cq, Domain, FastRegion, MadAgent, Qp, Request, Srq, QKEY};
use rdma_bindings as c;

module! {
    type: TestRequests,
    name: "test_requests",
    description: "Posts each kind of work request, for the tests",
    license: "GPL",
    params: {
        special: bool {
            default: false,
            description: "Post on QP0 and QP1, which needs no subnet manager, and on no other QP",
        },
        gid_index: u8 {
            default: 0,
            description: "The index of the port's GID to use",
        },
        mac: u64 {
            default: 0,
            description: "The port's MAC address, if it is a RoCE port",
        },
        edges: u16 {
            default: 0,
            description: "Check the edge cases instead, on the device that has this LID",
        },
        costs: u16 {
            default: 0,
            description: "Run the operations that are counted instead, on the device that has this LID",
        },
        empty_entries: bool {
            default: false,
            description: "Among those, scatter and gather entries of no bytes",
        },
    },
}

const SIGNALED: c::ib_send_flags = c::IB_SEND_SIGNALED;
const FLAGS: [c::ib_send_flags; 3] = [
    SIGNALED,
    SIGNALED | c::IB_SEND_SOLICITED,
    SIGNALED | c::IB_SEND_FENCE,
];
/// Where requests read and write, in the domain's memory.
const SOURCE: u64 = 0x108;
const TARGET: u64 = 0x1210;
/// No port has this LID.
const NOWHERE: u16 = 0x1234;
const PERMISSIVE_LID: u16 = 0xffff;
/// Enough sends to go round a queue twice.
const TWO_LAPS: usize = 150;

const NO_DEVICE: i32 = 1;
/// The work's errno, once there has been a device to work on.
static OUTCOME: Atomic<i32> = Atomic::new(NO_DEVICE);

struct Client(Opaque<c::ib_client>);

// SAFETY: Only the core uses the structure, under its own locks.
unsafe impl Sync for Client {}

static CLIENT: Client = Client(Opaque::new(c::ib_client {
    name: kernel::str::as_char_ptr_in_const_context(c"test_requests"),
    add: Some(add),
    // SAFETY: The rest are numbers, pointers and optional functions, which the core sets up.
    ..unsafe { zeroed() }
}));

struct TestRequests;

impl kernel::Module for TestRequests {
    fn init(_: &'static ThisModule) -> Result<Self> {
        // SAFETY: The structure is static, and is unregistered again at once.
        unsafe {
            kernel::error::to_result(c::ib_register_client(CLIENT.0.get()))?;
            c::ib_unregister_client(CLIENT.0.get());
        }
        match OUTCOME.load(Relaxed) {
            0 => Ok(Self),
            NO_DEVICE => Err(ENODEV),
            errno => Err(Error::from_errno(errno)),
        }
    }
}

/// # Safety
///
/// The core calls it as a client's `add`.
unsafe extern "C" fn add(device: *mut c::ib_device) -> c_int {
    let outcome = from_result(|| {
        // SAFETY: The device is alive during this call, and the domain does not outlast that.
        let domain = unsafe { Domain::new(device) }?;
        let costs = module_parameters::costs.value();
        match module_parameters::edges.value() {
            0 if costs != 0 && costs == domain.lid()? => costs::run(&domain),
            0 if costs != 0 => return Ok(NO_DEVICE),
            0 if module_parameters::special.value() => special(&domain),
            0 => ordinary(&domain),
            lid if lid == domain.lid()? => edges::check(&domain),
            _ => return Ok(NO_DEVICE),
        }
        .map(|()| 0)
    });
    if outcome != NO_DEVICE {
        OUTCOME.store(outcome, Relaxed);
    }
    0
}

/// Two ends of a connection, or two datagram QPs, on one port.
struct Pair<'a> {
    // In teardown order.
    sender: Qp<'a>,
    receiver: Qp<'a>,
    domain: &'a Domain,
    cqs: &'a [Cq<'a>; 2],
}

impl<'a> Pair<'a> {
    /// `adjust` changes how the sender is made.
    fn new(
        domain: &'a Domain,
        cqs: &'a [Cq<'a>; 2],
        kind: c::ib_qp_type,
        srq: Option<&'a Srq<'a>>,
        adjust: impl FnOnce(&mut c::ib_qp_init_attr),
    ) -> Result<Self> {
        let sender = Qp::new(domain, kind, &cqs[0], None, adjust)?;
        let receiver = Qp::new(domain, kind, &cqs[1], srq, |_| {})?;
        sender.connect(&receiver)?;
        receiver.connect(&sender)?;
        Ok(Self {
            sender,
            receiver,
            domain,
            cqs,
        })
    }

    /// Posts `requests` as one list, of which only the last may be signalled. They use up
    /// `receives` receives, which have `scatter` entries each.
    fn run(&self, requests: &mut [Request], receives: usize, scatter: usize) -> Result {
        let entries = [0, 1, 2].map(|entry| self.domain.entry(TARGET + 0x400 * entry, 0x300));
        self.receiver
            .receive(entries.get(..scatter).ok_or(EINVAL)?, receives, 0)?;
        self.sender.send(requests)?;
        self.cqs[0].expect_success()?;
        (0..receives).try_for_each(|_| self.cqs[1].expect_success())
    }

    /// Runs `request` with each flag, and twice in a list.
    fn vary(&self, request: Request, receives: usize) -> Result {
        for flags in FLAGS {
            self.run(&mut [request.with_flags(flags)], receives, 1)?;
        }
        self.run(
            &mut [request, request.with_flags(FLAGS[2])],
            2 * receives,
            2,
        )
    }

    /// Sends of each kind and shape. `address` gives each its destination.
    fn sends(&self, address: impl Fn(Request) -> Request) -> Result {
        let entry = |at, length| self.domain.entry(SOURCE + at, length);
        for opcode in [c::IB_WR_SEND, c::IB_WR_SEND_WITH_IMM] {
            self.vary(address(Request::new(opcode, &[entry(0, 33)])), 1)?;
        }
        let three = [entry(0, 5), entry(0x40, 6), entry(0x80, 7)];
        for gather in [&[][..], &three] {
            let request = address(Request::new(c::IB_WR_SEND, gather));
            self.run(&mut [request.with_flags(SIGNALED)], 1, 3)?;
        }
        Ok(())
    }

    fn writes(&self) -> Result {
        let (gather, to) = ([self.domain.entry(SOURCE, 44)], self.domain.remote(TARGET));
        self.vary(Request::new(c::IB_WR_RDMA_WRITE, &gather).at(to), 0)?;
        self.vary(
            Request::new(c::IB_WR_RDMA_WRITE_WITH_IMM, &gather).at(to),
            1,
        )
    }

    fn reads_and_atomics(&self) -> Result {
        let (scatter, at) = ([self.domain.entry(SOURCE, 8)], self.domain.remote(TARGET));
        self.vary(Request::new(c::IB_WR_RDMA_READ, &scatter).at(at), 0)?;
        // mlx5 has atomics for processes only.
        if self.domain.is_mlx5() {
            return Ok(());
        }
        let plain = [c::IB_WR_ATOMIC_CMP_AND_SWP, c::IB_WR_ATOMIC_FETCH_AND_ADD];
        let masked = [
            c::IB_WR_MASKED_ATOMIC_CMP_AND_SWP,
            c::IB_WR_MASKED_ATOMIC_FETCH_AND_ADD,
        ];
        let masked = masked
            .into_iter()
            .filter(|_| self.domain.has_masked_atomics());
        Iterator::chain(plain.into_iter(), masked)
            .try_for_each(|opcode| self.vary(Request::new(opcode, &scatter).atomic(at), 0))
    }

    /// Registers a region with each right, and invalidates it from either end.
    fn registrations(&self) -> Result {
        let region = FastRegion::new(self.domain, 4)?;
        let local = c::IB_ACCESS_LOCAL_WRITE;
        let rights = [
            0,
            local,
            c::IB_ACCESS_REMOTE_READ,
            local | c::IB_ACCESS_REMOTE_WRITE,
            local | c::IB_ACCESS_REMOTE_ATOMIC,
        ];
        for access in rights {
            let (register, key) = region.registration(SOURCE, 0x1100, access)?;
            let invalidate = Request::new(c::IB_WR_LOCAL_INV, &[]).invalidating(key);
            self.run(&mut [register, invalidate.with_flags(FLAGS[2])], 0, 0)?;
        }
        // On mlx5 a list of so many pages does not fit the WQE. Nothing reads them.
        let long = FastRegion::new(self.domain, 20)?;
        let (register, key) = long.registration(SOURCE, 17 * 0x1000, 0)?;
        let invalidate = Request::new(c::IB_WR_LOCAL_INV, &[]).invalidating(key);
        self.run(&mut [register, invalidate.with_flags(SIGNALED)], 0, 0)?;

        let (register, key) = region.registration(TARGET, 0x20, local)?;
        self.run(&mut [register.with_flags(SIGNALED)], 0, 0)?;
        let send = Request::new(c::IB_WR_SEND_WITH_INV, &[self.domain.entry(SOURCE, 9)]);
        self.run(&mut [send.invalidating(key).with_flags(SIGNALED)], 1, 1)
    }

    /// Arms a CQ in both ways with each sequence number, and goes round the queues.
    fn laps(&self) -> Result {
        let send = Request::new(c::IB_WR_SEND, &[self.domain.entry(SOURCE, 1)]);
        for what in [[c::IB_CQ_SOLICITED; 4], [c::IB_CQ_NEXT_COMP; 4]]
            .into_iter()
            .flatten()
        {
            self.cqs[1].notified(what, || self.run(&mut [send.with_flags(FLAGS[1])], 1, 1))?;
        }
        let mut list = [send; 10];
        list[9] = send.with_flags(SIGNALED);
        (0..TWO_LAPS / list.len()).try_for_each(|_| self.run(&mut list, 10, 1))
    }
}

fn datagrams(domain: &Domain, cqs: &[Cq<'_>; 2]) -> Result {
    for global in [false, true] {
        let ah = Ah::new(domain, domain.pd(), domain.lid()?, global)?;
        let pair = Pair::new(domain, cqs, c::IB_QPT_UD, None, |_| {})?;
        pair.sends(|request| request.to(&ah, pair.receiver.number(), QKEY))?;
    }
    // Those offloads are for IPoIB.
    if !domain.has_lso() || roce_mac().is_some() {
        return Ok(());
    }
    let ah = Ah::new(domain, domain.pd(), NOWHERE, false)?;
    let flags = c::IB_QP_CREATE_IPOIB_UD_LSO | c::IB_QP_CREATE_BLOCK_MULTICAST_LOOPBACK;
    let pair = Pair::new(domain, cqs, c::IB_QPT_UD, None, |init| {
        init.create_flags = flags as u32
    })?;
    let request = |opcode| Request::new(opcode, &[domain.entry(SOURCE, 0x900)]).to(&ah, 9, QKEY);
    let flags = SIGNALED | c::IB_SEND_IP_CSUM;
    pair.run(&mut [request(c::IB_WR_SEND).with_flags(flags)], 0, 0)?;
    // IPoIB's header, then IPv4's and TCP's. With TCP's options they fill more than one line.
    for tcp_words in [5, 11] {
        let mut header = [0; 4 + 20 + 44];
        (header[0], header[4], header[13], header[36]) = (0x08, 0x45, 6, tcp_words << 4);
        let header = &header[..24 + 4 * usize::from(tcp_words)];
        pair.run(
            &mut [request(c::IB_WR_LSO)
                .segmented(header, 0x400)
                .with_flags(flags)],
            0,
            0,
        )?;
    }
    Ok(())
}

fn ordinary(domain: &Domain) -> Result {
    let cqs = [Cq::new(domain)?, Cq::new(domain)?];
    let pair = |kind, srq| Pair::new(domain, &cqs, kind, srq, |_| {});
    pair(c::IB_QPT_RC, None)?.sends(|request| request)?;
    pair(c::IB_QPT_RC, None)?.writes()?;
    pair(c::IB_QPT_RC, None)?.reads_and_atomics()?;
    pair(c::IB_QPT_UC, None)?.sends(|request| request)?;
    pair(c::IB_QPT_UC, None)?.writes()?;
    pair(c::IB_QPT_RC, None)?.laps()?;
    if domain.has_fast_registration() {
        pair(c::IB_QPT_RC, None)?.registrations()?;
    }

    let signal_all = |init: &mut c::ib_qp_init_attr| init.sq_sig_type = c::IB_SIGNAL_ALL_WR;
    let send = Request::new(c::IB_WR_SEND, &[domain.entry(SOURCE, 1)]);
    Pair::new(domain, &cqs, c::IB_QPT_RC, None, signal_all)?.run(&mut [send], 1, 1)?;

    let srq = Srq::new(domain)?;
    Pair::new(domain, &cqs, c::IB_QPT_RC, Some(&srq), |_| {})?.sends(|request| request)?;
    datagrams(domain, &cqs)
}

/// The port's MAC address, if it is a RoCE port.
fn roce_mac() -> Option<[u8; 6]> {
    let mac = module_parameters::mac.value();
    let [_, _, bytes @ ..] = mac.to_be_bytes();
    (mac != 0).then_some(bytes)
}

/// The headers of these packets are the driver's work.
fn special(domain: &Domain) -> Result {
    let gather = [
        domain.entry(SOURCE, 0x18),
        domain.entry(SOURCE + 0x18, 0xe8),
    ];
    for (kind, qpn, lid, global) in [
        (c::IB_QPT_SMI, 0, NOWHERE, false),
        (c::IB_QPT_SMI, 0, PERMISSIVE_LID, false),
        (c::IB_QPT_GSI, 1, NOWHERE, false),
        (c::IB_QPT_GSI, 0x12_3456, NOWHERE, true),
    ] {
        // RoCE has no QP0.
        if kind == c::IB_QPT_SMI && roce_mac().is_some() {
            continue;
        }
        let agent = MadAgent::new(domain, kind)?;
        let ah = Ah::new(domain, agent.pd(), lid, global)?;
        let gather = gather.map(|entry| c::ib_sge {
            lkey: agent.lkey(),
            ..entry
        });
        // The high bit of a Q_Key asks for the QP's own.
        for (flags, qkey) in FLAGS.into_iter().zip([QKEY, 1 << 31, QKEY]) {
            let request = Request::new(c::IB_WR_SEND, &gather).to(&ah, qpn, qkey);
            agent.send(request.with_flags(flags))?;
        }
    }
    Ok(())
}
