//! Which of the tasks that are called for may start now.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use common::legacy::logging::Lasting;
use common::time::Backoff;
use tokio::time::Instant;

use super::capacity::Published;
use super::task::{Goal, Task};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// For our own change to come back through the watch.
const SETTLE: Duration = Duration::from_secs(2);
/// Events expire after an hour.
const RESTATE: Duration = Duration::from_secs(10 * 60);

#[derive(Default)]
pub struct Schedule {
    /// By [`Task::subject`].
    entries: HashMap<String, Entry>,
    next_due: Option<Instant>,
    /// The tasks that are due, and have not had room yet.
    backlog: VecDeque<Task>,
    /// The cluster is as it was when those were decided on.
    is_current: bool,
}

struct Entry {
    goal: Goal,
    /// `None` while it runs.
    not_before: Option<Instant>,
    /// Any change of goal counts, however small.
    exact: bool,
    backoff: Backoff,
    problem: Lasting,
}

impl Schedule {
    /// Takes all the tasks that are called for, in place of those that were.
    pub fn plan(&mut self, tasks: Vec<Task>, now: Instant) {
        let mut old = std::mem::take(&mut self.entries);
        (self.backlog, self.is_current) = (VecDeque::new(), true);
        for task in tasks {
            let (subject, goal) = (task.subject(), task.goal());
            if self.entries.contains_key(&subject) {
                continue;
            }
            let entry = match old.remove(&subject) {
                Some(entry)
                    if entry.not_before.is_none()
                        || entry.goal == goal
                        || (!entry.exact && entry.goal.is_close_to(&goal)) =>
                {
                    entry
                }
                _ => Entry {
                    goal,
                    not_before: Some(now),
                    exact: false,
                    backoff: Backoff::up_to(LONGEST_PAUSE),
                    problem: Lasting::default(),
                },
            };
            if entry.not_before.is_some_and(|time| time <= now) {
                self.backlog.push_back(task);
            }
            self.entries.insert(subject, entry);
        }
        self.entries.extend(old.into_iter().filter(|(_, entry)| entry.not_before.is_none()));
        let waiting = self.entries.values().filter_map(|entry| entry.not_before);
        self.next_due = waiting.filter(|time| *time > now).min();
    }

    /// Up to `room` of the plan's tasks, which then count as running.
    pub fn start(&mut self, room: usize) -> Vec<Task> {
        let count = if self.is_current { room.min(self.backlog.len()) } else { 0 };
        let tasks: Vec<_> = self.backlog.drain(..count).collect();
        for task in &tasks {
            if let Some(entry) = self.entries.get_mut(&task.subject()) {
                (entry.goal, entry.not_before) = (task.goal(), None);
            }
        }
        tasks
    }

    /// Nothing more starts until the next plan: a new PV may be what saves a volume's data.
    pub fn outdate(&mut self) {
        self.is_current = false;
    }

    /// Whether tasks that were due are waiting for a new plan.
    pub fn is_held_up(&self) -> bool {
        !self.is_current && !self.backlog.is_empty()
    }

    pub fn finish(&mut self, task: &Task, result: anyhow::Result<()>, now: Instant) {
        // The scheduler would otherwise send the claim straight back, on a capacity that is nearly true.
        if matches!(task, Task::Provision { .. }) && result.is_err() {
            self.entries.values_mut().for_each(|entry| entry.exact = true);
        }
        let Some(entry) = self.entries.get_mut(&task.subject()) else { return };
        let pause = match (&result, task) {
            (Err(_), _) => entry.backoff.pause(),
            (Ok(()), Task::Advertise { published: Published::Missing, .. }) => SETTLE,
            (Ok(()), Task::Advertise { .. } | Task::Refuse { .. }) => RESTATE,
            (Ok(()), _) => SETTLE,
        };
        entry.not_before = Some(now + pause);
        entry.problem.set(result.err().map(|error| format!("cannot {task}: {error:#}")));
    }

    pub fn forget_finished(&mut self) {
        self.entries.retain(|_, entry| entry.not_before.is_none());
    }

    /// Waits until a task that had to wait may start. It is safe to cancel.
    pub async fn next_due(&mut self) {
        match self.next_due {
            Some(time) => tokio::time::sleep_until(time).await,
            None => std::future::pending().await,
        }
        self.next_due = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advertise(class: &str, bytes: u64) -> Task {
        Task::Advertise {
            class: class.into(),
            class_uid: class.into(),
            bytes,
            published: Published::Unowned,
        }
    }

    impl Schedule {
        fn admit(&mut self, tasks: Vec<Task>, room: usize, now: Instant) -> Vec<Task> {
            self.plan(tasks, now);
            self.start(room)
        }
    }

    #[test]
    fn tasks_that_lacked_room_start_without_a_new_plan_unless_they_are_outdated() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        let tasks = |names: &str| names.split(' ').map(|name| advertise(name, 1)).collect();
        let subjects = |tasks: Vec<Task>| tasks.iter().map(Task::subject).collect::<Vec<_>>();
        assert_eq!(subjects(schedule.admit(tasks("a b c d"), 1, now)), ["capacity a"]);
        assert_eq!(subjects(schedule.start(1)), ["capacity b"]);
        assert_eq!(subjects(schedule.admit(tasks("a b d"), 5, now)), ["capacity d"]);

        schedule.plan(tasks("e"), now);
        assert!(!schedule.is_held_up());
        schedule.outdate();
        assert!(schedule.start(5).is_empty() && schedule.is_held_up());
        assert_eq!(subjects(schedule.admit(tasks("a e"), 5, now)), ["capacity e"]);
    }

    #[test]
    fn a_task_runs_once_at_a_time_within_the_room_and_backs_off_when_it_fails() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        let both = || vec![advertise("a", 1), advertise("b", 1)];
        assert_eq!(schedule.admit(both(), 1, now)[0].subject(), "capacity a");
        assert_eq!(schedule.admit(both(), 5, now).len(), 1);
        schedule.finish(&advertise("a", 1), Err(anyhow::anyhow!("no")), now);
        assert!(schedule.admit(both(), 5, now).is_empty());
        assert_eq!(schedule.admit(both(), 5, now + LONGEST_PAUSE).len(), 1);
    }

    #[test]
    fn after_a_claim_did_not_fit_any_change_of_capacity_is_stated() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        schedule.admit(vec![advertise("a", 1000), advertise("a", 1000)], 5, now);
        schedule.finish(&advertise("a", 1000), Ok(()), now);
        let order = crate::volume::create::Order {
            name: String::new(),
            wish: Default::default(),
            size: Default::default(),
            claim: None,
            provisional: true,
        };
        let provision = Task::Provision {
            claim: Default::default(),
            order: order.into(),
            policy: String::new(),
        };
        schedule.finish(&provision, Err(anyhow::anyhow!("no room")), now);
        assert_eq!(schedule.admit(vec![advertise("a", 999), advertise("a", 999)], 5, now).len(), 1);
    }

    #[test]
    fn a_capacity_is_restated_only_when_it_has_really_changed() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        schedule.admit(vec![advertise("a", 1000)], 5, now);
        schedule.finish(&advertise("a", 1000), Ok(()), now);
        assert!(schedule.admit(vec![advertise("a", 995)], 5, now).is_empty());
        assert_eq!(schedule.admit(vec![advertise("a", 985)], 5, now).len(), 1);
    }
}
