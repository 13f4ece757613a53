// SPDX-License-Identifier: GPL-2.0

//! ConnectX's error counters and warnings.

use super::{
    host::{Host, OUTBOX, PAGE, PD},
    queues::{pair, End, Setup, DEPTH, QPN, RC},
};
use crate::{fabric::Options, stats::Rule};
use prm::{
    cmd::{Opcode, Status},
    connectx::{Diagnostics, InitHca, TRANSPORT_ERRORS},
    event::{self, CableEvent, EventType, TemperatureEvent},
    qp::{AddressVector, Service},
    wqe::{DatagramSegment, SendOpcode},
    Layout,
};
use std::time::Duration;

const BY_PORT: &str = "connectx3-diagnostics";

fn counts(host: &mut Host, end: &End, port: u32) -> Diagnostics {
    host.at = end.card;
    let reply = host.immediate(Opcode::DIAG_RPRT, TRANSPORT_ERRORS, port, 0);
    assert_eq!(reply.control.status, Status::OK);
    host.get(OUTBOX)
}

#[test]
fn an_error_counts_at_each_end_for_the_card_and_its_port() {
    let (mut host, mut a, b) = pair(BY_PORT, Setup { rnr_retry: 2, ..RC }, &Options::default());
    (0..2).for_each(|_| a.send(&mut host, SendOpcode::SEND, &[]));
    host.run_for(Duration::from_secs(1));
    let none = Diagnostics::default();
    let requester = Diagnostics {
        sq_num_rnr: 3,
        sq_num_rree: 1,
        sq_num_wrfe: 1,
        ..none
    };
    let responder = Diagnostics {
        rq_num_rnr: 3,
        ..none
    };
    for (end, counted) in [(&a, requester), (&b, responder)] {
        assert_eq!(
            [0, 1, 2].map(|port| counts(&mut host, end, port)),
            [counted, counted, none]
        );
    }
}

#[test]
fn lost_packets_show_as_time_outs_duplicates_and_gaps() {
    let options = Options {
        drop: 10.0,
        ..Options::default()
    };
    let (mut host, mut a, mut b) = pair(BY_PORT, RC, &options);
    let buffer = host.alloc(PAGE);
    for _ in 1..DEPTH {
        b.receive(&mut host, &b.entry(buffer, 3000));
        a.send(&mut host, SendOpcode::SEND, &a.entry(buffer, 3000));
        host.run_for(Duration::from_secs(2));
        assert_eq!(
            (a.poll(&mut host), b.poll(&mut host)),
            (vec![Ok(3000)], vec![Ok(3000)])
        );
    }
    let (sent, received) = (counts(&mut host, &a, 1), counts(&mut host, &b, 1));
    assert!(sent.sq_num_to > 0 && received.rq_num_dup > 0);
    assert!((1..=received.rq_num_oos).contains(&sent.sq_num_oos));
}

#[test]
fn only_the_card_counts_a_dropped_datagram() {
    let setup = Setup {
        service: Service::UD,
        ..RC
    };
    let (mut host, mut a, b) = pair(BY_PORT, setup, &Options::default());
    let av = AddressVector {
        port: 1,
        pd: PD,
        dlid: 2,
        ..Default::default()
    };
    let target = DatagramSegment {
        av,
        qpn: QPN,
        qkey: 0x1234,
    };
    a.send(&mut host, SendOpcode::SEND, &target.encode());
    host.settle();
    assert_eq!(
        [0, 1].map(|port| counts(&mut host, &b, port).rq_num_udsdprd),
        [1, 0]
    );
}

#[test]
fn a_port_has_counters_only_if_the_firmware_says_so() {
    let mut host = Host::open("connectx2");
    host.immediate(Opcode::DIAG_RPRT, TRANSPORT_ERRORS, 1, 0);
    assert_eq!(host.rules(), [Rule::Parameter]);
}

#[test]
fn an_overheated_connectx_warns() {
    for (card, warnings) in [("connectx2", 1), ("sinai", 0)] {
        let mut host = Host::open(card);
        host.inject("overheat");
        let events = host.events();
        assert_eq!(events.len(), warnings);
        for event in events {
            let TemperatureEvent { current, threshold } = Layout::decode(&event.data);
            assert!(event.kind == EventType::FATAL_WARNING && current > threshold);
        }
    }
}

#[test]
fn cables_are_reported_only_once_init_hca_has_asked() {
    let asking = |host: &mut Host| {
        let init = InitHca {
            recoverable_error_event: true,
            ..Layout::decode(&host.init_hca())
        };
        init.encode()
    };
    let mut host = Host::new(&["connectx3"], &Options::default());
    host.start_firmware();
    let init = asking(&mut host);
    assert_eq!(host.command(Opcode::INIT_HCA, 0, &init), Status::BAD_PARAM);

    let mut host = Host::open(BY_PORT);
    host.inject("bad-cable=2");
    assert_eq!(host.event_kinds(), []);

    let mut host = Host::new(&[BY_PORT], &Options::default());
    let init = asking(&mut host);
    host.bring_up_with(&init);
    host.inject("bad-cable=2");
    host.inject("unsupported-cable");
    let events = host.events();
    assert_eq!(
        Vec::from_iter(events.iter().map(|event| event.subtype)),
        [event::BAD_CABLE, event::UNSUPPORTED_CABLE]
    );
    assert_eq!(CableEvent::decode(&events[0].data).port, 2);
}
