"""Assemble each task's commands into a group, whose help lists them in sections by purpose."""

from functools import cached_property

import click

from wormbench.cli import leaderboard, run, score, study
from wormbench.core.task_registry import find_task, get_main_task_name, list_tasks
from wormbench.harness import Harness

# The commands in each section of the help. The section without names has all the remaining ones.
HELP_SECTIONS = {
    "Get started": ("demo", "data"),
    "Try a model": ("check", "run", "score", "merge", "runs", "image"),
    "Compare results": (
        "compare",
        "conditions",
        "table",
        "horizons",
        "study",
        "reproduce",
        "findings",
    ),
    "Share results": ("serve", "board", "publish"),
    "More": (),
}


class SectionedGroup(click.Group):
    def get_help_sections(self) -> dict[str, tuple[str, ...]]:
        return HELP_SECTIONS

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        remaining_names = self.list_commands(context)
        for heading, section_names in self.get_help_sections().items():
            names = [name for name in section_names or remaining_names if name in remaining_names]
            remaining_names = [name for name in remaining_names if name not in names]
            rows = []
            for name in names:
                if command := self.get_command(context, name):
                    rows.append((name, command.get_short_help_str(200)))
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


class RootGroup(SectionedGroup):
    """The main task's commands need no prefix. Other tasks load only when they are named."""

    @cached_property
    def _top_level_commands(self) -> dict[str, click.Command]:
        shared_commands = (study.findings, run.image, run.runs, leaderboard.board)
        return {
            **build_task_group(get_main_task_name()).commands,
            **{str(command.name): command for command in shared_commands},
        }

    def list_commands(self, context: click.Context) -> list[str]:
        task_names = [name for name in list_tasks() if name != get_main_task_name()]
        return [*self._top_level_commands, "serve", *task_names]

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name == "serve":  # it has an option for each installed task, and finding those is slow
            return leaderboard.build_serve_command()
        if name in self._top_level_commands:
            return self._top_level_commands[name]
        return build_task_group(name) if name in list_tasks() else None

    def get_help_sections(self) -> dict[str, tuple[str, ...]]:
        *named_sections, last_section = HELP_SECTIONS.items()
        return dict([*named_sections, ("Other tasks", tuple(list_tasks())), last_section])


def build_task_group(name: str) -> click.Group:
    harness = Harness(name)
    task = find_task(name)
    data_commands = [*task.get_data_commands(), score.build_export_command(harness)]
    task_commands = {command.name: command for command in task.get_commands()}
    commands = [
        click.Group("data", data_commands, help="Build the dataset, or export it as plain files."),
        run.build_check_command(harness),
        run.build_run_command(harness),
        score.build_score_command(harness),
        score.build_compare_command(harness),
        score.build_merge_command(harness),
        score.build_table_command(harness, task_commands.pop("table", None)),
    ]
    if "condition" in task.metadata.breakdowns:
        commands.append(score.build_conditions_command(harness))
    if task.metadata.supports_study:
        commands.append(study.build_study_command(harness))
    commands += [leaderboard.build_publish_command(harness), *task_commands.values()]
    return SectionedGroup(name, commands, help=task.metadata.question)
