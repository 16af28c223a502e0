"""What toolchains share to run other people's programs: work folders, jobs and cached builds."""
