//! Carrying a plan out. Every leftover is the fault's own work: nothing is damaged by hand.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::etcd_load::{self, Acknowledged};
use super::images::Source;
use super::load::{LABELLED, Load, VENDOR_UNIT};
use super::plan::{Fault, Moment, Plan};
use crate::vendor::{self, Vendor};
use crate::{Lab, NodeKind, SCRIPT, wait};

/// What the checks need to know of a fault.
#[derive(Debug)]
pub struct Aftermath {
    /// When the node was last given a chance: its power, its API server or its disk space came back.
    pub relief: Instant,
    pub cuts: usize,
    /// Whether the moment that the fault waited for never came.
    pub missed: bool,
    /// The labelled pods that had been started before the last boot.
    pub due: Vec<Value>,
    pub killed: Option<&'static str>,
    /// Whether the node booted with a full disk.
    pub booted_full: bool,
    pub etcd_writes: Acknowledged,
}

impl Aftermath {
    pub fn of_nothing() -> Self {
        Self {
            relief: Instant::now(),
            cuts: 0,
            missed: false,
            due: Vec::new(),
            killed: None,
            booted_full: false,
            etcd_writes: Acknowledged::default(),
        }
    }
}

pub fn inflict(load: &mut Load<'_>, plan: &Plan) -> Result<Aftermath> {
    let lab = load.namespace.lab;
    let mut round = Round { lab, load, plan, aftermath: Aftermath::of_nothing() };
    round.note_due()?;
    round.run()?;
    if round.aftermath.cuts == 0 {
        round.aftermath.due.clear();
    }
    Ok(round.aftermath)
}

struct Round<'a, 'b> {
    lab: &'b Lab,
    load: &'a mut Load<'b>,
    plan: &'a Plan,
    aftermath: Aftermath,
}

impl Round<'_, '_> {
    fn run(&mut self) -> Result<()> {
        let Plan { fault, moment, arrival, force, twist, .. } = *self.plan;
        let spell = Duration::from_millis(self.plan.spell_ms);
        match fault {
            Fault::CutAtPodStart | Fault::CutAtVolumeOperation => {
                self.cut_at(moment, Self::come)?;
                self.go()?;
                self.boot()
            }
            Fault::CutAtDeletion => {
                let moment = if twist && self.load.has_relight { Moment::Pool } else { moment };
                self.cut_at(moment, |this| this.load.leave(false, force))?;
                self.load.arrive(arrival, None)?;
                self.boot()
            }
            Fault::CutInRecovery => {
                self.cut_at(Moment::Task, Self::come)?;
                self.go()?;
                self.boot()?;
                // Or the machine's control plane, which starts first, would set the cut off.
                wait::until("the API server answers", || self.lab.kubectl("get --raw /version"))?;
                self.cut_at(moment, |_| Ok(()))?;
                self.boot()
            }
            Fault::TwoCuts => {
                self.cut_at(moment, Self::come)?;
                self.boot()?;
                sleep(spell);
                self.cut()?;
                self.go()?;
                self.boot()
            }
            Fault::ApiDownAtBoot => {
                // A plugin that is never started again, as after its removal.
                Vendor::start(self.lab, &[vendor::csi("retired")])?;
                self.cut_at(moment, Self::come)?;
                self.go()?;
                self.note_due()?;
                self.lab.set_api(false)?;
                self.lab.boot()?;
                sleep(spell);
                self.lab.set_api(true)?;
                self.aftermath.relief = Instant::now();
                Ok(())
            }
            Fault::KilledDaemon | Fault::KilledKubelet => {
                let unit = if fault == Fault::KilledDaemon { self.plan.victim } else { "kubelet" };
                let process = self.lab.sh(&format!("systemctl show {unit} -P MainPID"))?;
                ensure!(process != "0", "{unit} does not run");
                self.aftermath.killed = Some(unit);
                // A new kubelet has to register the plugins anew.
                let forget = format!("[ {unit} != kubelet ] || : >/run/{VENDOR_UNIT}.log");
                self.at(moment, "run", &format!("kill -9 {process}; {forget}"), |this| {
                    this.come()?;
                    // The newest could go before the node has heard of it.
                    this.load.leave(false, force)
                })?;
                self.aftermath.relief = Instant::now();
                Ok(())
            }
            Fault::CutAtImageImport | Fault::CutAtImagePull => {
                let source =
                    if fault == Fault::CutAtImagePull { Source::Pull } else { Source::Import };
                let image = self.load.prepare_image(source)?;
                self.cut_at(moment, |this| this.load.arrive(arrival, Some(image)))?;
                // The newest has to stay, to show what has become of its image.
                self.load.leave(false, force)?;
                self.boot()
            }
            Fault::CutAtEtcdWrite => {
                let namespace = self.load.namespace;
                self.aftermath.etcd_writes =
                    etcd_load::during(namespace, || self.cut_at(moment, Self::come))?;
                self.go()?;
                self.boot()
            }
            Fault::CutInBoot => {
                self.cut_at(moment, Self::come)?;
                self.go()?;
                self.aftermath.cuts += 1;
                self.lab
                    .cut_in_boot(self.plan.boot_stage, Duration::from_millis(self.plan.delay_ms))?;
                self.boot()
            }
            Fault::FullDisk => {
                self.lab.fill_disk()?;
                self.lab.sh("test $(stat -fc %a /) -lt 2048").context("the disk is not full")?;
                self.come()?;
                self.go()?;
                self.keep_disk_full(spell)?;
                if twist {
                    self.aftermath.booted_full = true;
                    self.cut()?;
                    self.boot()?;
                    self.keep_disk_full(spell)?;
                }
                self.lab.free_disk()?;
                self.aftermath.relief = Instant::now();
                Ok(())
            }
        }
    }

    fn come(&mut self) -> Result<()> {
        self.load.arrive(self.plan.arrival, None)?;
        self.load.grow(self.plan);
        Ok(())
    }

    fn go(&mut self) -> Result<()> {
        self.load.leave(self.plan.arrival_leaves, self.plan.force)
    }

    fn cut(&mut self) -> Result<()> {
        self.aftermath.cuts += 1;
        self.lab.cut()
    }

    fn cut_at(
        &mut self,
        moment: Moment,
        cause: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.aftermath.cuts += 1;
        self.at(moment, "cut-after", "", cause)
    }

    /// Has the lab's `verb` run a script that awaits the moment and then does `blow`.
    fn at(
        &mut self,
        moment: Moment,
        verb: &str,
        blow: &str,
        cause: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let script = format!(
            "look() {{ {sign}; }}; before=$(look); echo armed
             while [ \"$(look)\" = \"$before\" ] && ((SECONDS < {limit})); do sleep 0.002; done
             sleep {delay}e-3; {blow}
             if ((SECONDS < {limit})); then echo hit; fi",
            limit = if self.lab.kind == NodeKind::Machine { 90 } else { 15 },
            sign = moment.sign(),
            delay = self.plan.delay_ms,
        );
        let mut command = Command::new(SCRIPT);
        let mut trigger =
            command.args([verb, "bash", "-c", &script]).stdout(Stdio::piped()).spawn()?;
        let mut output =
            BufReader::new(trigger.stdout.take().context("the trigger has no output")?);
        let mut said = String::new();
        output.read_line(&mut said)?;
        let caused = cause(self);
        output.read_to_string(&mut said)?;
        ensure!(trigger.wait()?.success(), "the lab's {verb} failed");
        self.aftermath.missed |= !said.contains("hit");
        caused
    }

    fn boot(&mut self) -> Result<()> {
        // The machine's API server is off now, so there the list from the round's start has to do.
        if self.lab.kind == NodeKind::Namespace {
            self.note_due()?;
        }
        self.aftermath.relief = Instant::now();
        self.lab.boot()
    }

    fn note_due(&mut self) -> Result<()> {
        let pods = self.load.namespace.app(LABELLED)?.into_iter();
        let started =
            pods.filter(|pod| pod["status"]["containerStatuses"][0]["containerID"].is_string());
        self.aftermath.due = started.collect();
        Ok(())
    }

    /// A volume that is deleted meanwhile frees its space.
    fn keep_disk_full(&self, spell: Duration) -> Result<()> {
        let started = Instant::now();
        while started.elapsed() < spell {
            sleep(Duration::from_millis(200));
            self.lab.fill_disk()?;
        }
        Ok(())
    }
}
