// SPDX-License-Identifier: GPL-2.0

//! The fields of shared layouts that are reserved on some chips.

use crate::profile::Chip;
use prm::{cmd::Mgm, infinihost, layout::Field, qp::QpOptions, Layout};
use std::any::type_name;

/// The names of the fields of `L` that `chip` lacks.
fn names<L: Layout>(chip: Chip) -> &'static str {
    macro_rules! layouts {
        ($($layout:ty { $($chips:pat => $names:literal,)* })*) => {
            match chip {
                $($($chips if type_name::<L>() == type_name::<$layout>() => $names,)*)*
                _ => "",
            }
        };
    }
    layouts! {
        infinihost::InitHca {
            Chip::Tavor => "sinai_key_optimization ipoib_checksum log_uarc_pages log_uars uarc_base",
            Chip::Memfree => "log_mtt_seg_size",
        }
        infinihost::Mpt {
            Chip::Tavor => "mtt_size",
        }
        infinihost::EqContext {
            Chip::Tavor => "memfree_pd",
            Chip::Memfree => "uar tavor_pd",
        }
        infinihost::CqContext {
            Chip::Tavor => "ci_record arm_record",
        }
        infinihost::QpContext {
            Chip::Tavor => "log_rq_size log_rq_stride log_sq_size log_sq_stride memfree_sched_queue \
                send_wqe_base send_record receive_wqe_base receive_record",
            Chip::Memfree => "tavor_sched_queue",
        }
        infinihost::SendFlags {
            Chip::Tavor => "ip_checksum l4_checksum",
        }
        QpOptions {
            Chip::Tavor | Chip::Memfree => "counter_index",
            Chip::Connectx => "port infinihost_rnr_retry",
        }
        Mgm {
            Chip::Tavor | Chip::Memfree => "protocol members",
        }
    }
}

/// The fields of `L` that are reserved on `chip`.
fn fields<L: Layout>(chip: Chip) -> impl Iterator<Item = &'static Field> {
    names::<L>(chip).split_whitespace().map(|name| {
        let field = L::FIELDS.iter().find(|field| field.name == name);
        field.expect("the table names only fields that its layouts have")
    })
}

/// The bytes of `value`, without what is reserved on `chip`.
pub fn encode_for<L: Layout>(chip: Chip, value: &L) -> L::Bytes {
    let mut bytes = value.encode();
    fields::<L>(chip).for_each(|field| field.place.set(bytes.as_mut(), 0));
    bytes
}
