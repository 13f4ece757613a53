// SPDX-License-Identifier: GPL-2.0

//! The test driver's Ethernet interface: a send ring, and two receive rings behind an RSS QP.

use crate::{
    fabric::Options,
    frame::{Header, Tag},
    ip::{Layer, TCP},
    tests::host::{pages, Host, EQN, INBOX, PAGE, UAR},
};
use prm::{
    cmd::{Hcr, Mgm, MgmMember, Opcode, Status},
    connectx::*,
    packet::{EtherType, Mac},
    qp::{CommonContext, QpOptions, Service},
    regs::{ConnectxSendDoorbell, CONNECTX_SEND_DOORBELL},
    wqe::{DataSegment, SendOpcode},
    Layout,
};

pub const SEND_QPN: u32 = 0x41;
/// The first of the two.
pub const RECEIVE_QPN: u32 = 0x50;
pub const RSS_QPN: u32 = 0x58;
/// A ring's CQ has the ring's number plus this.
const CQ_OFFSET: u32 = 0x40;
const KERNEL_PD: u32 = 8;
const PHYSICAL_REGION: u32 = 0x101;
const LOG_DEPTH: u8 = 4;
pub const DEPTH: u32 = 1 << LOG_DEPTH;
const BLOCK: u64 = 64;
const BUFFER: u64 = 2048;
pub const FRAME_SIZE: u16 = 1526;
pub const BROADCAST: Mac = [0xff; 6];

pub fn mac(card: usize) -> Mac {
    [2, 0, 0, 0, 0, card as u8 + 1]
}

/// The IPv4 and TCP headers of a flow from 66.9.149.187:2794 to 161.142.100.80:1766.
const FLOW: &str = "450000000001400040060000420995bba18e6450\
                    0aea06e6000000640000000050180000ffff0000";

/// A TCP segment of that flow, without its checksums.
pub fn tcp_frame(dmac: Mac, tag: Option<Tag>, data: &[u8]) -> Vec<u8> {
    let (smac, mut headers) = (mac(0), hex::decode(FLOW).unwrap());
    let length = (headers.len() + data.len()) as u16;
    headers[2..4].copy_from_slice(&length.to_be_bytes());
    let header = Header {
        dmac,
        smac,
        tag,
        service: false,
    };
    let start = header.start_frame(EtherType::IPV4, 0);
    let frame = [&start, &headers, data].concat();
    assert_eq!(Layer::in_frame(&frame).unwrap().protocol(), Some(TCP));
    frame
}

/// Cards of a kind that are open, with counter sets and the steering that they offer.
pub fn open(card: &str, count: usize, options: &Options) -> Host {
    let mut host = Host::new(&vec![card; count], options);
    for at in (0..count).rev() {
        host.at = at;
        let init = InitHca {
            unicast_steering: has_b0(&mut host),
            counters: true,
            ..Layout::decode(&host.init_hca())
        };
        host.bring_up_with(&init.encode());
    }
    host
}

fn has_b0(host: &mut Host) -> bool {
    host.card().profile().dev_cap.flags & prm::cmd::cap::UC_STEERING != 0
}

impl Host {
    /// Runs a polled command with a mailbox and an opcode modifier.
    pub fn modified(&mut self, opcode: Opcode, modifier: u8, about: u32, input: &[u8]) -> Hcr {
        self.write(INBOX, &[0; PAGE as usize]);
        self.write(INBOX, input);
        self.immediate(opcode, modifier, about, INBOX)
    }

    /// The Ethernet form of SET_PORT.
    pub fn set_ethernet(&mut self, port: u8, setting: PortSetting, input: &[u8]) -> Status {
        let about = u32::from_be_bytes(SetPortModifier { setting, port }.encode());
        let done = self.modified(Opcode::SET_IB, SET_PORT_ETHERNET, about, input);
        done.control.status
    }

    /// Brings a port up as Ethernet, with the card's address first in its MAC table.
    pub fn start_port(&mut self, port: u8) {
        let general = PortGeneral {
            set_frame_size: true,
            frame_size: FRAME_SIZE,
            ..Default::default()
        };
        self.set_ethernet(port, PortSetting::GENERAL, &general.encode());
        let (valid, mac) = (true, mac(self.at));
        let entry = MacEntry { valid, mac };
        self.set_ethernet(port, PortSetting::MAC_TABLE, &entry.encode());
        self.must(Opcode::INIT_IB, port.into(), &[]);
    }

    /// Takes a new QP to RTS with the same context.
    pub fn ready_qp(&mut self, qpn: u32, context: &[u8]) {
        let mailbox = [&QpOptions::default().encode()[..], context].concat();
        for opcode in [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP] {
            self.must(opcode, qpn, &mailbox);
        }
    }

    /// Lets a frame from a stranger reach the switch.
    pub fn inject_frame(&mut self, frame: &[u8]) {
        self.fabric.switch_frame(None, frame);
        self.settle();
    }
}

/// A ring and its CQ. No test goes round either.
struct Queue {
    wqes: u64,
    cqes: u64,
    /// The CQ's doorbell record, then the ring's.
    records: u64,
    buffers: u64,
    polled: u32,
}

/// A frame that has been received.
pub struct Arrival {
    pub ring: usize,
    pub cqe: Cqe,
    pub cqe_bytes: Vec<u8>,
    pub bytes: Vec<u8>,
}

pub struct Nic {
    pub card: usize,
    key: u32,
    sends: Queue,
    /// The blocks that have been posted.
    sent: u64,
    receives: [Queue; 2],
}

impl Queue {
    fn new(host: &mut Host, qpn: u32, timestamps: bool) -> Self {
        let queue = Self {
            wqes: host.alloc(PAGE),
            cqes: host.alloc_ring(DEPTH),
            records: host.alloc(16),
            buffers: host.alloc(BUFFER * u64::from(DEPTH)),
            polled: 0,
        };
        host.write(queue.wqes, &[0xff; PAGE as usize]);
        let context = CqContext {
            log_size: LOG_DEPTH,
            uar: UAR,
            eqn: EQN as u8,
            ring: pages(queue.cqes),
            record: queue.records,
            timestamps,
            ..Default::default()
        };
        host.must(Opcode::SW2HW_CQ, qpn + CQ_OFFSET, &context.encode());
        queue
    }

    /// The context of a QP with one send block, and no receive queue.
    fn context(&self, qpn: u32, base: QpContext) -> QpContext {
        QpContext {
            common: CommonContext {
                service: Service::MLX,
                mtu: ETHERNET_QP_MTU,
                log_max_message: ETHERNET_QP_LOG_MAX_MESSAGE,
                uar: UAR,
                send_cqn: qpn + CQ_OFFSET,
                receive_cqn: qpn + CQ_OFFSET,
                ..Default::default()
            },
            pd: KERNEL_PD,
            log_sq_stride: 2,
            primary: QpPath {
                link_type: LINK_ETHERNET,
                ..Default::default()
            },
            ring: pages(self.wqes),
            record: self.records + 8,
            ..base
        }
    }

    fn poll(&mut self, host: &Host) -> Option<Vec<u8>> {
        let bytes = host.read(self.cqes + 32 * u64::from(self.polled), Cqe::SIZE);
        let is_new = self.polled < DEPTH && !Cqe::decode(&bytes).owner;
        self.polled += u32::from(is_new);
        is_new.then_some(bytes)
    }
}

impl Nic {
    /// Starts port 1, and steers its own address and broadcasts to the RSS QP. `options` has what
    /// the receive rings do with tags and the FCS.
    pub fn new(host: &mut Host, card: usize, options: QpContext, timestamps: bool) -> Self {
        host.at = card;
        let region = Mpt {
            region: true,
            physical: true,
            local_read: true,
            local_write: true,
            key: PHYSICAL_REGION,
            pd: KERNEL_PD,
            length: !0,
            ..Default::default()
        };
        host.must(Opcode::SW2HW_MPT, PHYSICAL_REGION, &region.encode());
        let key = host.key(PHYSICAL_REGION);

        let sends = Queue::new(host, SEND_QPN, timestamps);
        let context = QpContext {
            log_sq_size: (PAGE / BLOCK).ilog2() as u8,
            ..Default::default()
        };
        host.ready_qp(SEND_QPN, &sends.context(SEND_QPN, context).encode());
        let receives = [RECEIVE_QPN, RECEIVE_QPN + 1].map(|qpn| {
            let queue = Queue::new(host, qpn, timestamps);
            for index in 0..u64::from(DEPTH) {
                let entry = DataSegment {
                    inline: false,
                    byte_count: BUFFER as u32,
                    lkey: key,
                    address: queue.buffers + index * BUFFER,
                };
                host.write(queue.wqes + BLOCK + 16 * index, &entry.encode());
            }
            host.write(queue.records + 8, &DEPTH.to_be_bytes());
            let context = QpContext {
                log_rq_size: LOG_DEPTH,
                ..options
            };
            host.ready_qp(qpn, &queue.context(qpn, context).encode());
            queue
        });
        let nic = Self {
            card,
            key,
            sends,
            sent: 0,
            receives,
        };
        nic.spread(host, RssContext::default());
        host.start_port(1);
        if has_b0(host) {
            nic.steer(host, mac(card));
            nic.steer(host, BROADCAST);
        } else {
            nic.calculate_qpns(host, false);
        }
        nic
    }

    pub fn plain(host: &mut Host, card: usize) -> Self {
        Self::new(host, card, QpContext::default(), false)
    }

    /// Makes the RSS QP anew, with the function and the headers that `rss` names.
    pub fn spread(&self, host: &mut Host, rss: RssContext) {
        host.at = self.card;
        host.immediate(Opcode::TO_RST_QP, 2, RSS_QPN, 0);
        let flagged = QpContext {
            rss: true,
            ..Default::default()
        };
        let mut context = self.receives[0].context(RECEIVE_QPN, flagged).encode();
        let rss = RssContext {
            log_qps: 1,
            base_qpn: RECEIVE_QPN,
            default_qpn: RECEIVE_QPN,
            ..rss
        };
        rss.encode_into(&mut context[RSS_CONTEXT_OFFSET..]);
        host.ready_qp(RSS_QPN, &context);
    }

    /// An entry that lists the RSS QP.
    fn entry(gid: [u8; 16], next_index: u32) -> Vec<u8> {
        let head = Mgm {
            next_index,
            protocol: PROTOCOL_ETHERNET,
            members: 1,
            gid,
        };
        let member = MgmMember {
            qpn: RSS_QPN,
            ..Default::default()
        };
        [&head.encode()[..], &member.encode()].concat()
    }

    /// B0: steers `mac` to the RSS QP. One address in a test may have another's hash.
    pub fn steer(&self, host: &mut Host, mac: Mac) {
        const SPARE: u32 = 15;
        host.at = self.card;
        let (port, unicast) = (1, mac[0] & 1 == 0);
        let key = SteeringKey { port, unicast, mac }.encode();
        let hash = host.modified(Opcode::MGID_HASH, HASH_ETHERNET, 0, &key);
        let index = hash.out_param as u32;
        host.must(Opcode::READ_MGM, index, &[]);
        let old: Mgm = host.get(crate::tests::host::OUTBOX);
        if old.members == 0 {
            return host.must(Opcode::WRITE_MGM, index, &Self::entry(key, 0));
        }
        host.must(Opcode::WRITE_MGM, SPARE, &Self::entry(key, 0));
        host.must(Opcode::WRITE_MGM, index, &Self::entry(old.gid, SPARE));
    }

    fn calculate_qpns(&self, host: &mut Host, promiscuous: bool) {
        let calc = RqpCalc {
            base_qpn: RSS_QPN,
            log_macs: 7,
            promiscuous,
            promiscuous_qpn: RSS_QPN,
            multicast_default: true,
            multicast_qpn: RSS_QPN,
            ..Default::default()
        };
        host.set_ethernet(1, PortSetting::RQP_CALC, &calc.encode());
    }

    pub fn be_promiscuous(&self, host: &mut Host) {
        host.at = self.card;
        if !has_b0(host) {
            return self.calculate_qpns(host, true);
        }
        for unicast in [true, false] {
            let about = u32::from_be_bytes(DefaultSteering { port: 1, unicast }.encode());
            let entry = Self::entry([0; 16], 0);
            host.modified(Opcode::WRITE_MGM, WRITE_MCG_DEFAULT, about, &entry);
        }
    }

    /// Posts `data`, after any LSO headers, and lets `edit` have the WQE first.
    pub fn post(
        &mut self,
        host: &mut Host,
        lso: Option<(u16, &[u8])>,
        data: &[u8],
        edit: impl FnOnce(&mut [u8]),
    ) {
        host.at = self.card;
        let address = host.alloc(data.len() as u64);
        host.write(address, data);
        let mut wqe = vec![0; ControlSegment::SIZE];
        if let Some((mss, headers)) = lso {
            let header_size = headers.len() as u16;
            wqe.extend(LsoSegment { mss, header_size }.encode());
            wqe.extend(headers);
            wqe.resize(wqe.len().next_multiple_of(16), 0);
        }
        let entry = DataSegment {
            inline: false,
            byte_count: data.len() as u32,
            lkey: self.key,
            address,
        };
        wqe.extend(entry.encode());
        let control = ControlSegment {
            opcode: lso.map_or(SendOpcode::SEND, |_| SendOpcode::LSO),
            big_lso_header: lso.is_some(),
            size: (wqe.len() / 16) as u8,
            flags: SendFlags {
                signaled: Signaled(true),
                solicited: true,
                ip_checksum: true,
                l4_checksum: true,
                ..Default::default()
            },
            ..Default::default()
        };
        control.encode_into(&mut wqe);
        edit(&mut wqe);
        host.write(self.sends.wqes + BLOCK * self.sent, &wqe);
        self.sent += (wqe.len() as u64).div_ceil(BLOCK);
        let doorbell = ConnectxSendDoorbell { qpn: SEND_QPN };
        host.ring(CONNECTX_SEND_DOORBELL, doorbell);
        host.settle();
    }

    pub fn send(&mut self, host: &mut Host, frame: &[u8]) {
        self.post(host, None, frame, |_| ());
    }

    /// Clears the stamp of a block of the send ring.
    pub fn unstamp(&self, host: &Host, block: u64) {
        host.write(self.sends.wqes + BLOCK * block, &[0; 4]);
    }

    /// The send CQEs since the last call.
    pub fn completions(&mut self, host: &Host) -> Vec<Vec<u8>> {
        std::iter::from_fn(|| self.sends.poll(host)).collect()
    }

    /// The frames since the last call, ring by ring.
    pub fn arrivals(&mut self, host: &Host) -> Vec<Arrival> {
        let mut all = Vec::new();
        for (ring, queue) in self.receives.iter_mut().enumerate() {
            while let Some(cqe_bytes) = queue.poll(host) {
                let cqe = Cqe::decode(&cqe_bytes);
                let buffer = queue.buffers + BUFFER * u64::from(cqe.wqe_index);
                let bytes = host.read(buffer, u64::from(cqe.byte_count).min(BUFFER) as usize);
                all.push(Arrival {
                    ring,
                    cqe,
                    cqe_bytes,
                    bytes,
                });
            }
        }
        all
    }

    /// Whether a stranger's frame with this destination and tag arrives.
    pub fn gets(&mut self, host: &mut Host, dmac: Mac, tag: Option<Tag>) -> bool {
        host.inject_frame(&tcp_frame(dmac, tag, &[0; 8]));
        !self.arrivals(host).is_empty()
    }
}
