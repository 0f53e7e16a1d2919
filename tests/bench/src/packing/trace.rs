//! The nodes and pods of an experiment, in the format of Alibaba's GPU trace of 2023.

use std::fs;
use std::path::Path;

use anyhow::{Context as _, anyhow, bail, ensure};
use fastrand::Rng;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shardgate_core::text::decode;

/// What pods ask for in all, in thousandths of the GPUs.
const DEMAND: u64 = 1300;
const MAX_PODS: usize = 100_000;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Trace {
    pub(super) nodes: Vec<Node>,
    pub(super) pods: Vec<Pod>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Node {
    pub(super) cpu_milli: u32,
    pub(super) memory_mib: u32,
    pub(super) gpu: u32,
    #[serde(default)]
    pub(super) model: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Pod {
    pub(super) cpu_milli: u32,
    pub(super) memory_mib: u32,
    pub(super) num_gpu: u32,
    /// Of each GPU.
    pub(super) gpu_milli: u32,
    /// The models that it accepts, joined by `|`. If it is empty, any will do.
    #[serde(default)]
    pub(super) gpu_spec: String,
}

impl Trace {
    pub(super) fn read(nodes: &Path, pods: &Path) -> anyhow::Result<Self> {
        let pod_problem = |pod: &Pod| match (pod.num_gpu, pod.gpu_milli) {
            (0, _) | (1..=8, 1..=1000) => None,
            _ => Some("num_gpu must be at most 8, and gpu_milli from 1 to 1000"),
        };
        let node_problem = |node: &Node| (node.gpu > 64).then_some("gpu must be at most 64");
        Ok(Self { nodes: rows(nodes, node_problem)?, pods: rows(pods, pod_problem)? })
    }

    /// Its slices are spread evenly over all sizes, unlike those of the production trace.
    pub(super) fn invent(random: &mut Rng) -> Self {
        let node = |gpu| Node {
            cpu_milli: gpu * 12_000,
            memory_mib: gpu * 49_152,
            gpu,
            model: "T4".into(),
        };
        let mut pod = || {
            let (num_gpu, gpu_milli) = match random.u8(..100) {
                0..70 => (1, random.u32(5..100) * 10),
                70..96 => (1, 1000),
                _ => (1 << random.u8(1..=3), 1000),
            };
            let milli = num_gpu * gpu_milli;
            let (cpu_milli, memory_mib) = (milli * random.u32(4..=14), milli * random.u32(8..=48));
            Pod { cpu_milli, memory_mib, num_gpu, gpu_milli, gpu_spec: String::new() }
        };
        Self {
            nodes: [8, 2, 8, 4].into_iter().cycle().take(60).map(node).collect(),
            pods: (0..2000).map(|_| pod()).collect(),
        }
    }

    /// Keeps every nth node, and draws pods until they ask for more than those have.
    pub(super) fn experiment(&self, every: usize, random: &mut Rng) -> anyhow::Result<Self> {
        let mut trace =
            Self { nodes: self.nodes.iter().step_by(every).cloned().collect(), pods: Vec::new() };
        ensure!(
            trace.gpus() > 0,
            "the nodes that were taken have no GPU; check --nodes and --every"
        );
        ensure!(self.pods.iter().any(|pod| pod.milli() > 0), "no pod asks for a GPU; check --pods");
        let mut wanted = trace.gpus() * DEMAND;
        while let Some(pod) = random.choice(&self.pods).filter(|_| wanted > 0) {
            ensure!(trace.pods.len() < MAX_PODS, "that takes over {MAX_PODS} pods; raise --every");
            wanted = wanted.saturating_sub(pod.milli());
            trace.pods.push(pod.clone());
        }
        Ok(trace)
    }

    pub(super) fn gpus(&self) -> u64 {
        self.nodes.iter().map(|node| u64::from(node.gpu)).sum()
    }
}

impl Pod {
    pub(super) fn milli(&self) -> u64 {
        u64::from(self.num_gpu) * u64::from(self.gpu_milli)
    }
}

fn rows<T: DeserializeOwned>(
    path: &Path,
    problem: impl Fn(&T) -> Option<&'static str>,
) -> anyhow::Result<Vec<T>> {
    let name = path.display();
    let bytes = fs::read(path).with_context(|| format!("cannot read {name}"))?;
    let text = decode(&bytes).map_err(|error| anyhow!(error.in_file(&name)))?;
    let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_reader(text.as_bytes());
    let rows = reader.deserialize().collect::<Result<Vec<T>, _>>();
    let rows = rows.with_context(|| {
        format!("{name} needs the columns that --help names, with commas between them")
    })?;
    if let Some((row, problem)) = (1..).zip(&rows).find_map(|(row, it)| Some((row, problem(it)?))) {
        bail!("{name}, row {row}: {problem}");
    }
    Ok(rows)
}
