// SPDX-License-Identifier: GPL-2.0

//! The sizes and places of the context tables.

use crate::{dev_cap, dev_lim, BARS};
use prm::{
    checked::{Format, Limits, Memory},
    profile::{Error, Host, Plan, Request, Table},
    Layout,
};

const ROOMY: Memory = Memory {
    start: 0,
    size: 1 << 40,
};

fn plan(format: Format, request: Request, page_size: u64, memory: Memory) -> Result<Plan, Error> {
    let limits = match format {
        Format::ConnectX => Limits::connectx(&Layout::decode(&dev_cap()), BARS[1], page_size),
        _ => Limits::infinihost(&Layout::decode(&dev_lim()), format, BARS[1], page_size),
    };
    Plan::new(
        format,
        &limits.unwrap(),
        &request,
        Host {
            page_size,
            pages: (64 << 30) / page_size,
            frugal: false,
        },
        memory,
    )
}

/// Asserts that the tables are whole pages, aligned, apart and inside `memory`.
pub fn assert_packed(plan: &Plan, page_size: u64, memory: Memory) {
    let p = plan;
    let mut tables: Vec<Table> = vec![
        p.qp,
        p.qp_extension,
        p.qp_alternate,
        p.responder,
        p.srq,
        p.cq,
        p.eq,
        p.mpt,
        p.mtt,
        p.mcg,
        p.cmpt,
        p.uar_scratch,
        p.uarc,
        p.eec[0],
        p.eec[1],
    ];
    tables.retain(|table| table.size > 0);
    tables.sort_by_key(|table| table.base);
    let mut end = memory.start;
    for table in tables {
        assert_eq!(table.base, end);
        assert_eq!(
            (
                (table.base - memory.start) % table.size,
                table.size % page_size
            ),
            (0, 0)
        );
        assert!(table.size >= u64::from(table.entry_size) * u64::from(table.count));
        end += table.size;
    }
    assert!(end - memory.start == plan.size && plan.size <= memory.size);
}

#[test]
fn the_defaults_are_those_of_the_c_drivers() {
    let counts = |format| {
        let p = plan(format, Request::default(), 4096, ROOMY).unwrap();
        [
            p.qp.count,
            p.rdb_per_qp,
            p.cq.count,
            p.srq.count,
            p.mpt.count,
            p.mcg.count,
            p.mtt.count,
            p.mtt.entry_size,
        ]
    };
    assert_eq!(
        counts(Format::MemFree),
        [1 << 16, 4, 1 << 16, 1024, 1 << 17, 1 << 13, 1 << 20, 64]
    );
    assert_eq!(counts(Format::Tavor), counts(Format::MemFree));
    assert_eq!(
        counts(Format::ConnectX),
        [1 << 18, 16, 1 << 16, 1 << 16, 1 << 19, 1 << 13, 1 << 25, 8]
    );
}

#[test]
fn tables_are_packed_for_each_page_size() {
    let attached = Memory {
        start: 0xe000_0000,
        size: 122 << 20,
    };
    for page_size in [4096, 16384, 65536] {
        for (format, memory) in [
            (Format::Tavor, attached),
            (Format::MemFree, ROOMY),
            (Format::ConnectX, ROOMY),
        ] {
            assert_packed(
                &plan(format, Request::default(), page_size, memory).unwrap(),
                page_size,
                memory,
            );
        }
    }
}

#[test]
fn a_request_is_rounded_up_or_refused_by_name() {
    let with = |request| {
        plan(
            Format::MemFree,
            request,
            4096,
            Memory {
                start: 0,
                size: 1 << 32,
            },
        )
    };
    assert_eq!(
        with(Request {
            qps: Some(3000),
            ..Default::default()
        })
        .unwrap()
        .qp
        .count,
        4096
    );
    for (request, text) in [
        (
            Request {
                qps: Some(1024),
                ..Default::default()
            },
            "num_qp=1024 is out of range",
        ),
        (
            Request {
                cqs: Some(u32::MAX),
                ..Default::default()
            },
            "num_cq=4294967295 is out of range",
        ),
        (
            Request {
                srqs: Some(2048),
                ..Default::default()
            },
            "num_srq=2048 is out of range",
        ),
        (
            Request {
                log_mtts_per_segment: Some(6),
                ..Default::default()
            },
            "log_mtts_per_seg=6 is out of range",
        ),
        (
            Request {
                mtt_segments: Some(1 << 27),
                ..Default::default()
            },
            "; lower num_mtt",
        ),
    ] {
        let error = with(request).unwrap_err().to_string();
        assert!(error.contains(text), "{error}");
    }
}

#[test]
fn the_quarters_of_the_cmpt_lie_a_gibibyte_apart() {
    let plan = plan(Format::ConnectX, Request::default(), 4096, ROOMY).unwrap();
    let eqs = plan.cmpt_quarter(3, &plan.eq, 4096);
    assert_eq!((eqs.base - plan.cmpt.base, eqs.size), (3 << 30, 8192));
}

#[test]
fn a_frugal_host_gets_small_tables_unless_it_asks() {
    let limits = Limits::connectx(&Layout::decode(&dev_cap()), BARS[1], 4096).unwrap();
    let host = Host {
        page_size: 4096,
        pages: 1 << 16,
        frugal: true,
    };
    let request = Request {
        mpts: Some(1 << 19),
        ..Request::default()
    };
    let plan = Plan::new(Format::ConnectX, &limits, &request, host, ROOMY).unwrap();
    for (table, supply) in [
        (plan.qp, limits.qps),
        (plan.cq, limits.cqs),
        (plan.srq, limits.srqs),
    ] {
        assert!(
            (512..=4096).contains(&(table.count - supply.reserved)),
            "{table:?}"
        );
    }
    assert_eq!((plan.mpt.count, plan.mtt.count), (1 << 19, 1 << 15));
}

#[test]
fn tables_that_do_not_fit_name_the_parameter_that_was_raised() {
    let attached = Memory {
        start: 0,
        size: 122 << 20,
    };
    type Raise = fn(&mut Request);
    let cases: [(&str, Raise); 6] = [
        ("num_mpt", |request| request.mpts = Some(1 << 23)),
        ("num_cq", |request| request.cqs = Some(1 << 21)),
        ("num_qp", |request| request.qps = Some(1 << 20)),
        ("rdb_per_qp", |request| request.rdb_per_qp = Some(32)),
        ("num_mtt", |request| request.mtt_segments = Some(1 << 21)),
        ("log_mtts_per_seg", |request| {
            request.log_mtts_per_segment = Some(5)
        }),
    ];
    for (name, raise) in cases {
        // This one is set too, but is not to blame.
        let mut request = Request {
            mcgs: Some(1024),
            ..Default::default()
        };
        raise(&mut request);
        let error = plan(Format::Tavor, request, 4096, attached).unwrap_err();
        assert!(
            error.to_string().ends_with(&format!("; lower {name}")),
            "{name}: {error}"
        );
    }
}
