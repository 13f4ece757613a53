// SPDX-License-Identifier: GPL-2.0

//! Binds libibverbs, with its inline functions, parts of libmlx5, and the kernel's uverbs ABI.

use anyhow::{Context, Result};
use std::path::{Path, PathBuf};

/// The kernel's headers in `rdma/`.
const ABI_HEADERS: [&str; 7] = [
    "ib_user_verbs",
    "ib_user_ioctl_cmds",
    "ib_user_ioctl_verbs",
    "rdma_user_ioctl_cmds",
    "mthca-abi",
    "mlx4-abi",
    "mlx5-abi",
];

/// Starts bindings for the C source `text`. It goes to the file `header`, which the wrappers of
/// inline functions include.
fn bindings(header: &Path, text: &str, includes: &[PathBuf]) -> Result<bindgen::Builder> {
    std::fs::write(header, text)?;
    Ok(bindgen::builder()
        .header(header.to_string_lossy())
        .clang_args(includes.iter().map(|dir| format!("-I{}", dir.display())))
        .rust_target(env!("CARGO_PKG_RUST_VERSION").parse()?)
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false))
}

fn main() -> Result<()> {
    println!("cargo:rerun-if-changed=build.rs");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").context("cargo sets OUT_DIR")?);
    let mut includes = Vec::new();
    for library in ["libibverbs", "libmlx5"] {
        includes.extend(pkg_config::probe_library(library)?.include_paths);
    }

    // Inline functions have no symbols, so bindgen writes a C wrapper for each.
    let wrappers = out.join("inline.c");
    let verbs = "#include <infiniband/mlx5dv.h>\n";
    bindings(&out.join("verbs.h"), verbs, &includes)?
        .allowlist_item("_*(ibv|IBV)_.*")
        .allowlist_item("mlx5dv_(query_device|context_comp_mask)")
        .allowlist_item("mlx5dv_(create_qp|qp_ex_from_ibv_qp_ex|wr_raw_wqe|sw_parsing_offloads)")
        .allowlist_item("mlx5dv_qp_(init_attr_mask|create_send_ops_flags)")
        .allowlist_item("MLX5_(OPCODE|WQE_CTRL|ETH_WQE)_.*")
        .wrap_static_fns(true)
        .wrap_static_fns_path(&wrappers)
        .generate()?
        .write_to_file(out.join("verbs.rs"))?;
    cc::Build::new()
        .file(wrappers)
        .includes(&includes)
        .opt_level(2)
        .try_compile("inline")?;

    let abi = ABI_HEADERS.map(|header| format!("#include <rdma/{header}.h>\n"));
    bindings(&out.join("abi.h"), &abi.concat(), &includes)?
        .allowlist_file(".*/rdma/.*")
        .generate()?
        .write_to_file(out.join("abi.rs"))?;
    Ok(())
}
