// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that query a QP and move it between states.

use super::mailbox;
use crate::{
    card::{
        commands::parse,
        function::{placement::Kind, tables::Tables, Function},
        outcome::{not_owned, require, Outcome},
        transport::{
            limits,
            ports::Node,
            qp::{Attributes, Context, Qp, Role, Tagging},
            Transport,
        },
    },
    profile::{Chip, Profile},
};
use prm::{
    cmd::{Hcr, Opcode, Status, SQD_EVENT},
    connectx::{self, RssContext, ETHERNET_QP_MTU, RSS_CONTEXT_OFFSET},
    infinihost,
    qp::{CommonContext, Migration, QpOptions, QpState, Service, QP_CONTEXT_OFFSET},
    Layout,
};

const NUMBER_MASK: u32 = 0xff_ffff;
/// TO_RST_QP's opcode modifier bit that allows any state, not only Error.
const FROM_ANY_STATE: u8 = 2;

/// `options`, with what a transition always sets.
fn required(opcode: Opcode, options: QpOptions) -> QpOptions {
    match opcode {
        Opcode::INIT2RTR_QP => QpOptions {
            primary_path: true,
            counter_index: true,
            sched_queue: true,
            max_responder: true,
            min_rnr_timer: true,
            ..options
        },
        Opcode::RTR2RTS_QP => QpOptions {
            ack_timeout: true,
            retry_count: true,
            rnr_retry: true,
            infinihost_rnr_retry: true,
            max_requester: true,
            ..options
        },
        _ => options,
    }
}

fn add_qp(tables: &mut Tables, transport: &mut Transport, qp: Qp) -> Outcome {
    let index = tables.usable(Kind::Qp, qp.qpn)?;
    transport.qps.insert(index, Box::new(qp));
    tables.set_live(Kind::Qp, index, true);
    Ok(())
}

/// RST2INIT_QP.
pub fn create_qp(function: &mut Function, transport: &mut Transport, command: &Hcr) -> Outcome {
    let qpn = command.in_modifier & NUMBER_MASK;
    let (_, context, rss) = qp_input(function, command)?;
    // A process can claim that its QP is in Reset, so this is no violation.
    if transport.with_qp(function, qpn, |_, _, _| ()).is_some() {
        return Err(Status::BAD_QP_STATE.into());
    }
    let mut attributes = context.attributes();
    let service = attributes.service;
    require!(
        service.name().is_some()
            && (service != Service::XRC || function.profile.chip == Chip::Connectx),
        Parameter,
        BAD_PARAM,
        "service type {service}"
    );
    if let Some(cqn) = [attributes.send_cqn, attributes.receive_cqn]
        .into_iter()
        .find(|&cqn| !transport.cqs.has_cq(&function.tables, cqn))
    {
        return Err(not_owned("CQ", cqn));
    }
    if let Some(srqn) = attributes
        .srqn
        .filter(|srqn| !transport.srqs.queues.contains_key(srqn))
    {
        return Err(not_owned("SRQ", srqn));
    }
    let is_ring = service == Service::MLX && attributes.primary.roce.is_some();
    require!(
        is_ring || rss.is_none(),
        Parameter,
        BAD_PARAM,
        "only a QP for Ethernet frames can have RSS"
    );
    let kernel = is_ring && function.tables.physical_pds().any(|pd| pd == attributes.pd);
    if is_ring {
        attributes.role = Role::Ring { kernel };
    } else if service == Service::MLX {
        attributes.primary.port = (qpn & 1) as u8 + 1;
        // With RoCE v2, a ConnectX's port has a second QP1, of any number.
        attributes.fixed_port =
            function.profile.chip != Chip::Connectx || transport.is_special(qpn);
    }
    transport.note_kernel_uar(qpn, attributes.uar);
    if let Context::Infinihost(qp) = &context {
        transport.kernel_queues.check_record_gap(
            function,
            qp.common.uar,
            qp.send_record,
            qp.receive_record,
        )?;
    }
    let (sends, mut receives) = context.queues(&function.tables, qpn)?;
    let [sq, rq] = context.shapes();
    // `mlx4_en` gives its send rings and its RSS QP a doorbell record that leads nowhere.
    receives.take_if(|_| kernel && rq.log_size == 0);
    if let Some(queue) = receives.as_mut().filter(|_| is_ring) {
        queue.name = "ETH";
        let index = (function.tables.placement).index(Kind::Cq, attributes.receive_cqn);
        let cq = transport.cqs.queues.get_mut(&index);
        cq.into_iter().for_each(|cq| cq.fills |= kernel);
    }
    limits::check_qp(function, &attributes, sq, receives.is_some().then_some(rq))?;
    add_qp(
        &mut function.tables,
        transport,
        Qp {
            qpn,
            state: QpState::INIT,
            attributes,
            context: Some(context),
            rss,
            sends: Some(sends),
            receives,
            ..Default::default()
        },
    )
}

/// Checks that a RoCE QP's card has its version, and its port the entries that its path names.
fn check_roce(profile: &Profile, node: &Node, qp: &Attributes) -> Outcome {
    require!(
        !qp.roce_v2 || profile.dev_cap.bmme_flags & connectx::bmme::ROCE_V2 != 0,
        Parameter,
        BAD_PARAM,
        "this card has no RoCE v2"
    );
    let Some(path) = qp.primary.roce.filter(|_| qp.role == Role::Plain) else {
        return Ok(());
    };
    let port = &node.card_port(qp.primary.port).ethernet;
    require!(
        port.macs.get(path.smac_index).is_some()
            && !matches!(path.tagging, Tagging::Index(index) if port.vlans.get(index).is_none()),
        ObjectState,
        BAD_PARAM,
        "the port's MAC or VLAN table lacks an entry of {path:x?}"
    );
    Ok(())
}

pub fn modify_qp(function: &mut Function, transport: &mut Transport, command: &Hcr) -> Outcome {
    use QpState as S;
    let opcode = command.control.opcode;
    let (from, to): (&[QpState], _) = match opcode {
        Opcode::INIT2INIT_QP => (&[S::INIT], S::INIT),
        Opcode::INIT2RTR_QP => (&[S::INIT], S::RTR),
        Opcode::RTR2RTS_QP => (&[S::RTR], S::RTS),
        Opcode::RTS2RTS_QP => (&[S::RTS], S::RTS),
        Opcode::SQERR2RTS_QP => (&[S::SQ_ERROR], S::RTS),
        Opcode::RTS2SQD_QP => (&[S::RTS], S::DRAINING),
        Opcode::SQD2SQD_QP => (&[S::SQD], S::SQD),
        _ => (&[S::SQD], S::RTS),
    };
    let (options, context, _) = qp_input(function, command)?;
    let new = context.attributes();
    let outcome = transport.with_qp(
        function,
        command.in_modifier & NUMBER_MASK,
        |transport, function, qp| {
            // A QP can fail at any time, so the driver's idea of its state may fairly be stale.
            if !from.contains(&qp.state) {
                return Err(Status::BAD_QP_STATE.into());
            }
            let mut attributes = qp.attributes;
            attributes.update(&new, required(opcode, options), function.profile.chip);
            limits::check_reads(&function.profile, &attributes)?;
            if opcode == Opcode::INIT2RTR_QP {
                attributes.mtu = new.mtu;
                attributes.log_max_message = new.log_max_message;
                attributes.remote_qpn = new.remote_qpn;
                attributes.roce_v2 = new.roce_v2;
                let port = attributes.primary.port;
                let mtus = match attributes.role {
                    Role::Ring { .. } => ETHERNET_QP_MTU..=ETHERNET_QP_MTU,
                    _ => 1..=5,
                };
                if !mtus.contains(&new.mtu) || !(1..=function.profile.ports()).contains(&port) {
                    return Err(Status::BAD_PARAM.into());
                }
                check_roce(&function.profile, &transport.node, &attributes)?;
                qp.responder.start(new.next_receive_psn);
            }
            let migrates = (qp.attributes.migration, attributes.migration)
                == (Migration::ARMED, Migration::MIGRATED);
            qp.attributes = attributes;
            qp.state = to;
            match opcode {
                Opcode::RTR2RTS_QP => {
                    qp.attributes.roce_entropy = new.roce_entropy;
                    qp.requester.start(new.next_send_psn);
                }
                Opcode::RTS2SQD_QP => {
                    qp.report_drained = command.in_modifier & SQD_EVENT != 0;
                    transport.check_drained(function, qp);
                }
                _ => {}
            }
            if migrates {
                transport.migrate(function, qp);
            }
            transport.wake(qp);
            Ok(())
        },
    );
    outcome.unwrap_or(Err(Status::BAD_QP_STATE.into()))
}

pub fn qp_to_error(function: &mut Function, transport: &mut Transport, command: &Hcr) -> Outcome {
    let qpn = command.in_modifier & NUMBER_MASK;
    let flushed = transport.with_qp(function, qpn, |transport, function, qp| {
        transport.fail_qp(function, qp, None);
        transport.flush(function, qp);
    });
    match flushed {
        Some(()) => Ok(()),
        None => add_qp(
            &mut function.tables,
            transport,
            Qp {
                qpn,
                state: QpState::ERROR,
                ..Default::default()
            },
        ),
    }
}

pub fn qp_to_reset(function: &mut Function, transport: &mut Transport, command: &Hcr) -> Outcome {
    let index = function
        .tables
        .placement
        .index(Kind::Qp, command.in_modifier);
    let modifier = command.control.op_modifier;
    let state = transport.qps.get(&index).map(|qp| qp.state);
    if modifier & FROM_ANY_STATE == 0 && state != Some(QpState::ERROR) {
        return Err(Status::BAD_QP_STATE.into());
    }
    if function.profile.chip != Chip::Connectx && modifier & 1 == 0 {
        query_qp(function, transport, command)?;
    }
    if transport.remove_qp(index) {
        function.tables.set_live(Kind::Qp, index, false);
    }
    Ok(())
}

pub fn query_qp(function: &Function, transport: &Transport, command: &Hcr) -> Outcome {
    let index = function
        .tables
        .placement
        .index(Kind::Qp, command.in_modifier);
    let bytes = match transport.qps.get(&index) {
        Some(qp) => Context::report(qp, &function.profile),
        None => Context::report(&Qp::default(), &function.profile),
    };
    mailbox::write(&function.tables, command, &bytes)
}

pub fn conf_special_qp(profile: &Profile, transport: &mut Transport, command: &Hcr) -> Outcome {
    let (base, kind) = (
        command.in_modifier & NUMBER_MASK,
        usize::from(command.control.op_modifier),
    );
    let connectx = profile.chip == Chip::Connectx;
    require!(
        base % if connectx { 8 } else { 2 } == 0,
        Parameter,
        BAD_PARAM,
        "the special QPs start at {base:#x}"
    );
    let special = &mut transport.special_qps;
    match special.get_mut(kind) {
        _ if connectx => *special = [base, if base == 0 { 0 } else { base + 2 }],
        Some(first) => *first = base,
        // The raw QPs, which ib_mthca only ever turns off.
        None => require!(base == 0, Parameter, BAD_OP, "the model has no raw QPs"),
    }
    Ok(())
}

/// The mailbox of a command that changes a QP.
fn qp_input(
    function: &Function,
    command: &Hcr,
) -> Outcome<(QpOptions, Context, Option<RssContext>)> {
    let mut bytes = mailbox::read(
        function,
        command,
        QP_CONTEXT_OFFSET + infinihost::QpContext::SIZE,
    )?;
    let (options, context) = bytes.split_at_mut(QP_CONTEXT_OFFSET);
    let mut rss = None;
    if function.profile.chip == Chip::Connectx && connectx::QpContext::decode(context).rss {
        let overlay = &mut context[RSS_CONTEXT_OFFSET..][..RssContext::SIZE];
        rss = Some(parse(function, overlay)?);
        overlay.fill(0);
    }
    let context = match function.profile.chip {
        Chip::Connectx => Context::Connectx(parse(function, context)?),
        _ => Context::Infinihost(parse(function, context)?),
    };
    let CommonContext { qpn, migration, .. } = *context.common();
    // iPXE leaves the number out.
    require!(
        qpn == 0 || qpn == command.in_modifier & NUMBER_MASK,
        Parameter,
        BAD_PARAM,
        "the context is for QP {qpn:#x}"
    );

    require!(
        migration.name().is_some(),
        Parameter,
        BAD_PARAM,
        "path migration state {migration}"
    );
    Ok((parse(function, options)?, context, rss))
}
