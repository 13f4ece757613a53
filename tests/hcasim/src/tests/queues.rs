// SPDX-License-Identifier: GPL-2.0

//! The test driver's queues, in the three formats.

use super::host::{pages, Host, EQN, PD, REGION, UAR};
use crate::{card::reserved::encode_for, fabric::Options, profile::Chip};
use prm::{
    cmd::Opcode,
    connectx,
    infinihost::{self, DoorbellRecord, Link, NextSegment, RecordType},
    qp::{QpOptions, Service},
    regs::{
        self, ConnectxSendDoorbell, CqDoorbell, MemfreeSendDoorbell, TavorReceiveDoorbell,
        TavorSendDoorbell,
    },
    wqe::{DataSegment, SendOpcode, Syndrome, INVALID_LKEY},
    Layout,
};

pub const QPN: u32 = 0x48;
pub const CQN: u32 = 0x80;
const LOG_DEPTH: u8 = 5;
pub const DEPTH: u32 = 1 << LOG_DEPTH;
const LOG_STRIDE: u8 = 3;
pub const STRIDE: u32 = 16 << LOG_STRIDE;
/// Just below where PSNs wrap.
const FIRST_PSN: u32 = 0xff_fffa;

/// How a QP is set up.
#[derive(Clone, Copy)]
pub struct Setup {
    pub service: Service,
    pub rnr_retry: u8,
    pub log_cq_size: u8,
}

pub const RC: Setup = Setup {
    service: Service::RC,
    rnr_retry: 7,
    log_cq_size: 7,
};

/// A completion's length, or why it failed.
pub type Done = Result<u32, Syndrome>;

/// A QP and its CQ on one card. No test goes round a ring.
pub struct End {
    pub card: usize,
    pub key: u32,
    pub buffer: u64,
    cq: u64,
    cq_size: u32,
    /// ConnectX's doorbell records: the CQ's, then the QP's.
    records: u64,
    sent: u32,
    posted: u32,
    polled: u32,
}

/// Two cards of a kind on an active subnet, with a QP on each that names the other.
pub fn pair(card: &str, setup: Setup, options: &Options) -> (Host, End, End) {
    let mut host = Host::new(&[card, card], options);
    let ends = [0, 1].map(|at| {
        host.at = at;
        host.bring_up();
        End::new(&mut host, setup)
    });
    host.configure_subnet();
    let [a, b] = ends;
    (host, a, b)
}

impl End {
    pub fn new(host: &mut Host, setup: Setup) -> Self {
        let (key, log_size) = (host.key(REGION), setup.log_cq_size);
        let (cq, buffer, records) = (
            host.alloc_ring(1 << log_size),
            host.alloc((2 * DEPTH * STRIDE).into()),
            host.alloc(16),
        );
        let eqn = EQN as u8;
        let context = match host.chip() {
            Chip::Connectx => connectx::CqContext {
                log_size,
                uar: UAR,
                eqn,
                ring: pages(cq),
                record: records,
                ..Default::default()
            }
            .encode(),
            chip => encode_for(
                chip,
                &infinihost::CqContext {
                    start: cq,
                    log_size,
                    uar: UAR,
                    eqn,
                    pd: PD,
                    lkey: key,
                    arm_record: 1,
                    ..Default::default()
                },
            ),
        };
        host.must(Opcode::SW2HW_CQ, CQN, &context);

        let common = prm::qp::CommonContext {
            service: setup.service,
            migration: prm::qp::Migration::MIGRATED,
            mtu: 1,
            log_max_message: 30,
            uar: UAR,
            qpn: QPN,
            remote_qpn: QPN,
            log_max_requester: 2,
            retry_count: 7,
            min_rnr_timer: 12,
            next_send_psn: FIRST_PSN,
            next_receive_psn: FIRST_PSN,
            send_cqn: CQN,
            receive_cqn: CQN,
            remote_read: true,
            remote_write: true,
            remote_atomic: true,
            qkey: 0x1234,
            ..Default::default()
        };
        let route = prm::qp::Route {
            dlid: 2 - host.at as u16,
            ack_timeout: 12,
            ..Default::default()
        };
        macro_rules! context {
            ($family:ident, {$($path:tt)*}, $($member:ident: $value:expr),*) => {
                encode_for(host.chip(), &$family::QpContext {
                    common, pd: PD,
                    log_rq_size: LOG_DEPTH, log_rq_stride: LOG_STRIDE, log_sq_size: LOG_DEPTH, log_sq_stride: LOG_STRIDE,
                    primary: $family::QpPath { route, $($path)* ..Default::default() },
                    $($member: $value,)* ..Default::default()
                }).to_vec()
            };
        }
        let context = match host.chip() {
            Chip::Connectx => {
                context!(connectx, {}, rnr_retry: setup.rnr_retry, ring: pages(buffer), record: records + 8, fast_register: true)
            }
            _ => {
                context!(infinihost, { port: 1, rnr_retry: setup.rnr_retry, }, wqe_lkey: key, send_wqe_base: buffer as u32,
                receive_wqe_base: buffer as u32 + DEPTH * STRIDE, send_record: 2, receive_record: 3)
            }
        };
        // No ConnectX send request is posted yet.
        host.write(buffer, &[0x80].repeat((DEPTH * STRIDE) as usize));
        for opcode in [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP] {
            host.must(
                opcode,
                QPN,
                &[&QpOptions::default().encode()[..], &context].concat(),
            );
        }
        Self {
            card: host.at,
            key,
            buffer,
            cq,
            cq_size: 1 << log_size,
            records,
            sent: 0,
            posted: 0,
            polled: 0,
        }
    }

    pub fn entry(&self, address: u64, len: usize) -> Vec<u8> {
        DataSegment {
            inline: false,
            byte_count: len as u32,
            lkey: self.key,
            address,
        }
        .encode()
        .into()
    }

    /// Posts a signaled request. `segments` follow its first.
    pub fn send(&mut self, host: &mut Host, opcode: SendOpcode, segments: &[u8]) {
        host.at = self.card;
        let address = self.buffer + u64::from(self.sent * STRIDE);
        let (size, flags) = (
            1 + segments.len().div_ceil(16) as u8,
            infinihost::SendFlags {
                signaled: true,
                always1: true,
                ..Default::default()
            },
        );
        let link = Link {
            address: address as u32 / 64,
            opcode,
            doorbell: true,
            fence: false,
            size,
        };
        host.write(address + 16, segments);
        host.write(
            address,
            &NextSegment {
                flags,
                ..Default::default()
            }
            .encode(),
        );
        match host.chip() {
            Chip::Connectx => {
                let flags = connectx::SendFlags {
                    signaled: connectx::Signaled(true),
                    ..Default::default()
                };
                host.write(
                    address,
                    &connectx::ControlSegment {
                        opcode,
                        size,
                        flags,
                        ..Default::default()
                    }
                    .encode(),
                );
                host.ring(
                    regs::CONNECTX_SEND_DOORBELL,
                    ConnectxSendDoorbell { qpn: QPN },
                );
            }
            Chip::Memfree => {
                host.write(
                    host.record(2),
                    &DoorbellRecord {
                        counter: self.sent + 1,
                        number: QPN,
                        kind: RecordType::SQ,
                        ..Default::default()
                    }
                    .encode(),
                );
                host.ring(
                    regs::SEND_DOORBELL,
                    MemfreeSendDoorbell {
                        count: 1,
                        counter: self.sent as u16,
                        fence: false,
                        opcode,
                        qpn: QPN,
                        size,
                    },
                );
            }
            Chip::Tavor => host.ring(
                regs::SEND_DOORBELL,
                TavorSendDoorbell {
                    address: link.address,
                    fence: false,
                    opcode,
                    qpn: QPN,
                    size,
                },
            ),
        }
        self.sent += 1;
    }

    pub fn receive(&mut self, host: &mut Host, entries: &[u8]) {
        host.at = self.card;
        let address = self.buffer + u64::from((DEPTH + self.posted) * STRIDE);
        let list = [
            entries,
            &DataSegment {
                lkey: INVALID_LKEY,
                ..Default::default()
            }
            .encode(),
        ]
        .concat();
        self.posted += 1;
        if host.chip() == Chip::Connectx {
            host.write(address, &list);
            return host.write(self.records + 8, &self.posted.to_be_bytes());
        }
        host.write(address + 16, &list);
        if host.chip() == Chip::Tavor {
            let size = 1 + (entries.len() / 16) as u8;
            host.ring(
                regs::RECEIVE_DOORBELL,
                TavorReceiveDoorbell {
                    address: address as u32 / 64,
                    size,
                    number: QPN,
                    count: 1,
                },
            );
        } else {
            host.write(
                host.record(3),
                &DoorbellRecord {
                    counter: self.posted,
                    number: QPN,
                    kind: RecordType::RQ,
                    ..Default::default()
                }
                .encode(),
            );
        }
    }

    pub fn arm(&self, host: &mut Host, sequence: u8) {
        host.at = self.card;
        host.ring(
            regs::CQ_DOORBELL,
            CqDoorbell {
                sequence,
                command: 2,
                cqn: CQN,
                param: self.polled,
            },
        );
    }

    /// The completions since the last call. A Tavor entry that stands for several gives them all.
    pub fn poll(&mut self, host: &mut Host) -> Vec<Done> {
        host.at = self.card;
        let mut done = Vec::new();
        while self.polled < self.cq_size {
            let address = self.cq + 32 * u64::from(self.polled);
            let (new, old) = (
                host.get::<connectx::Cqe>(address),
                host.get::<infinihost::Cqe>(address),
            );
            match host.chip() {
                _ if new.owner => break,
                Chip::Connectx if new.opcode == connectx::CQE_ERROR => {
                    done.push(Err(host.get::<connectx::CqeError>(address).syndrome))
                }
                Chip::Tavor | Chip::Memfree if old.opcode >= infinihost::CQE_RECEIVE_ERROR => {
                    let error: infinihost::ErrorCqe = host.get(address);
                    done.push(Err(error.syndrome));
                    done.extend(vec![Err(Syndrome::FLUSHED); error.doorbell_count.into()]);
                }
                _ => done.push(Ok(new.byte_count)),
            }
            self.polled += 1;
        }
        done
    }
}
